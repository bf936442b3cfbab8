//! Chooses the chunks of files that a reader needs, by their heads alone, and gives them as one
//! stream.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use stackloom_model::Nanos;

use crate::chunk::{Chunk, HEAD_LEN, Head, SIGNATURE_LEN, kind};

/// What happens just outside a stretch of time can explain what is inside it.
const LONGEST_MARGIN: Nanos = 2_000_000_000;

#[derive(Clone)]
pub enum Stored {
    Open(Arc<File>),
    /// A folder can have more files than a process may have open.
    Closed(PathBuf),
}

impl Stored {
    fn open(&self) -> io::Result<Arc<File>> {
        match self {
            Self::Open(file) => Ok(file.clone()),
            // One that was being written takes its final name when its period ends.
            Self::Closed(path) => {
                File::open(path).or_else(|_| File::open(path.with_extension(""))).map(Arc::new)
            }
        }
    }
}

enum Piece {
    /// The ranges that follow are of this file.
    File(Stored),
    Range(Range<u64>),
    Bytes(io::Cursor<Vec<u8>>),
}

#[derive(Default)]
pub struct Selection {
    pieces: VecDeque<Piece>,
    file: Option<Arc<File>>,
    pub bytes: u64,
    pub all_events: u64,
    pub chosen_events: u64,
}

struct Located {
    head: Head,
    range: Range<u64>,
}

impl Selection {
    /// `files` follow one another in one recording. Away from `window`, digests stand in for events.
    pub fn new(files: &[Stored], window: (Nanos, Nanos)) -> io::Result<Self> {
        let mut selection = Self::default();
        for (index, stored) in files.iter().enumerate() {
            selection.pieces.push_back(Piece::File(stored.clone()));
            if index == 0 {
                selection.choose(0..SIGNATURE_LEN as u64);
            } else {
                selection
                    .pieces
                    .push_back(Piece::Bytes(io::Cursor::new(Chunk::generation().bytes().into())));
            }
            let file = stored.open()?;
            let end = selection.add_file(&file, window, index > 0)?;
            // What is not a whole chunk is the reader's to report, and so is the end.
            if index + 1 == files.len()
                || head_at(&file, end)?.is_none_or(|last| last.head.kind != kind::END)
            {
                selection.choose(end..file.metadata()?.len().max(end));
                break;
            }
        }
        Ok(selection)
    }

    /// Returns where its chunks end.
    fn add_file(
        &mut self,
        file: &File,
        window: (Nanos, Nanos),
        continues: bool,
    ) -> io::Result<u64> {
        let (len, mut position) = (file.metadata()?.len(), SIGNATURE_LEN as u64);
        let mut segment = Vec::new();
        let is_whole = |chunk: &Located| chunk.range.end <= len && chunk.head.kind != kind::END;
        while let Some(chunk) = head_at(file, position)?.filter(is_whole) {
            position = chunk.range.end;
            match chunk.head.kind {
                _ if continues && (chunk.head.restated || chunk.head.kind == kind::HEADER) => {}
                kind::DIGEST => {
                    self.add_segment(&std::mem::take(&mut segment), Some(chunk), window)
                }
                kind::GENERATION => {
                    segment.push(chunk);
                    self.add_segment(&std::mem::take(&mut segment), None, window);
                }
                _ => segment.push(chunk),
            }
        }
        self.add_segment(&segment, None, window);
        Ok(position)
    }

    fn add_segment(
        &mut self,
        chunks: &[Located],
        digest: Option<Located>,
        (from, to): (Nanos, Nanos),
    ) {
        let stand_in = digest.as_ref().filter(|Located { head, .. }| {
            let margin = head.reached.saturating_sub(head.first).min(LONGEST_MARGIN);
            let is_near = head.first.saturating_sub(margin) <= to
                && head.reached.saturating_add(margin) >= from;
            !is_near && !head.lasting
        });
        for Located { head, range } in chunks {
            self.all_events += u64::from(head.events);
            if stand_in.is_none() || !head.is_of_segment() {
                self.chosen_events += u64::from(head.events);
                self.choose(range.clone());
            }
        }
        self.chosen_events += stand_in.map_or(0, |digest| digest.head.events.into());
        // It also tells the reader where the next segment begins.
        digest.into_iter().for_each(|digest| self.choose(digest.range));
    }

    fn choose(&mut self, range: Range<u64>) {
        self.bytes += range.end - range.start;
        match self.pieces.back_mut() {
            Some(Piece::Range(last)) if last.end == range.start => last.end = range.end,
            _ => self.pieces.push_back(Piece::Range(range)),
        }
    }
}

fn head_at(file: &File, position: u64) -> io::Result<Option<Located>> {
    let mut bytes = [0; HEAD_LEN];
    match read_exact_at(file, &mut bytes, position) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        read => read?,
    }
    let (head, body_len) = Head::parse(&bytes);
    Ok(Some(Located { head, range: position..position + (HEAD_LEN + body_len) as u64 }))
}

#[cfg(unix)]
fn read_exact_at(file: &File, bytes: &mut [u8], position: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, position)
}

#[cfg(not(unix))]
fn read_exact_at(mut file: &File, bytes: &mut [u8], position: u64) -> io::Result<()> {
    file.seek(SeekFrom::Start(position))?;
    file.read_exact(bytes)
}

impl Read for Selection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(piece) = self.pieces.front_mut() {
            let len = match (piece, self.file.as_deref()) {
                (Piece::File(stored), _) => {
                    self.file = Some(stored.open()?);
                    0
                }
                (Piece::Range(range), Some(mut file)) => {
                    file.seek(SeekFrom::Start(range.start))?;
                    let len = file.take(range.end - range.start).read(buffer)?;
                    range.start += len as u64;
                    len
                }
                (Piece::Bytes(bytes), _) => bytes.read(buffer)?,
                (Piece::Range(_), None) => 0,
            };
            if len > 0 || buffer.is_empty() {
                return Ok(len);
            }
            self.pieces.pop_front();
        }
        Ok(0)
    }
}
