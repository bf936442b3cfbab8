//! A `.loom` file, or the folder of a rotating recording, as a source that can skip.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use stackloom_model::{Batch, Format, Header, Nanos, Progress, Source};
use uuid::Uuid;

use crate::chunk::Splitter;
use crate::reader::Loom;
use crate::rotation::Part;
use crate::selection::{Selection, Stored};

const ALL_TIME: (Nanos, Nanos) = (0, Nanos::MAX);
/// The index is used if it spares a reader all but this part of the events.
const WORTHWHILE_DIVISOR: u64 = 3;

pub struct LoomFiles {
    header: Header,
    files: Vec<Stored>,
    notes: Vec<String>,
    narrowed: (Nanos, Nanos),
    selection: Option<Selection>,
    /// From the first read on.
    stream: Option<Loom<Box<dyn Read + Send>>>,
}

impl LoomFiles {
    pub fn open(mut file: File) -> Result<Self> {
        let (_, header) = Splitter::open(&file)?;
        file.rewind()?;
        Ok(Self::new(header, vec![Stored::Open(Arc::new(file))]))
    }

    fn new(header: Header, files: Vec<Stored>) -> Self {
        let header = Header { format: Format::Loom, ..header };
        Self { header, files, notes: Vec::new(), narrowed: ALL_TIME, selection: None, stream: None }
    }

    /// Takes the newest run of files that follow one another without a gap.
    pub fn open_folder(folder: &Path) -> Result<Self> {
        let mut parts = Vec::new();
        for entry in std::fs::read_dir(folder)? {
            let path = entry?.path();
            parts.extend(Part::of(&path).map(|(part, header)| (part, header, path)));
        }
        let newest = parts.iter().max_by_key(|(part, header, _)| (header.clock.wall, part.number));
        let (newest, ..) = *newest
            .context("it is a folder, but not one that `start --rotate` wrote; name a file")?;
        let all = parts.len();
        parts.retain(|(part, ..)| part.recording == newest.recording);
        parts.sort_by_key(|(part, ..)| part.number);
        parts.dedup_by_key(|(part, ..)| part.number);
        let gap = parts.windows(2).rposition(|pair| pair[1].0.number - pair[0].0.number > 1);
        let run = &parts[gap.map_or(0, |gap| gap + 1)..];

        let (first, last) = (&run[0].1, &run[run.len() - 1].1);
        let id = Uuid::from_u128(first.id.as_u128() ^ last.id.as_u128().rotate_left(1));
        let mut files: Vec<_> = run.iter().map(|(.., path)| Stored::Closed(path.clone())).collect();
        // The oldest is the next to be removed for room.
        files[0] = Stored::Open(File::open(&run[0].2)?.into());
        let mut source = Self::new(Header { id, ..first.clone() }, files);
        if run.len() < all {
            source.notes.push(format!(
                "Only the newest {} of the folder's {all} traces are read, since the others are of \
                 another recording or lie before a gap. Each can be opened by its name.",
                run.len()
            ));
        }
        Ok(source)
    }

    fn start(&mut self) -> Result<Loom<Box<dyn Read + Send>>> {
        let (input, size): (Box<dyn Read + Send>, _) =
            match (self.selection.take(), &self.files[..]) {
                (None, [Stored::Open(file)]) => {
                    let mut file = file.clone();
                    file.rewind()?;
                    let size = file.metadata()?.len();
                    (Box::new(file), size)
                }
                (selection, files) => {
                    let selection =
                        selection.map_or_else(|| Selection::new(files, ALL_TIME), Ok)?;
                    let size = selection.bytes;
                    (Box::new(selection), size)
                }
            };
        let mut stream = Loom::open(input, Some(size))?;
        stream.narrow(self.narrowed.0, self.narrowed.1);
        Ok(stream)
    }
}

impl Source for LoomFiles {
    fn header(&self) -> &Header {
        &self.header
    }

    fn read(&mut self, batch: &mut Batch) -> Result<Progress> {
        let stream = match self.stream {
            Some(ref mut stream) => stream,
            None => {
                let stream = self.start()?;
                self.stream.insert(stream)
            }
        };
        let progress = stream.read(batch)?;
        batch.notes.append(&mut self.notes);
        Ok(progress)
    }

    fn narrow(&mut self, from: Nanos, to: Nanos) {
        self.narrowed = (from, to);
        self.focus(from, to);
    }

    fn focus(&mut self, from: Nanos, to: Nanos) -> bool {
        if (from, to) == ALL_TIME {
            return false;
        }
        // If the heads cannot be read, the reading itself will say why.
        let Ok(selection) = Selection::new(&self.files, (from, to)) else { return false };
        let is_worthwhile = selection.chosen_events * WORTHWHILE_DIVISOR < selection.all_events;
        if is_worthwhile {
            self.selection = Some(selection);
        }
        is_worthwhile
    }
}
