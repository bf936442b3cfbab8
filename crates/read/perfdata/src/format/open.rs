//! The header of a file, a pipe or a folder.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use stackloom_model::Cursor;

use super::attr::Attr;
use super::input::{Input, map};
use super::recording::Recording;
use super::stream::Stream;
use super::words;

const MAGIC: &[u8] = b"PERFILE2";
const BIG_ENDIAN_MAGIC: &[u8] = b"2ELIFREP";
const FIRST_GENERATION_MAGIC: &[u8] = b"PERFFILE";
const PIPE_HEADER_SIZE: u64 = 16;
const FILE_HEADER_SIZE: u64 = 104;
const DAMAGED_HEADER: &str = "its perf.data header is damaged or cut short";

pub fn is_perf_data(head: &[u8]) -> bool {
    [MAGIC, BIG_ENDIAN_MAGIC, FIRST_GENERATION_MAGIC].iter().any(|magic| head.starts_with(magic))
}

/// Checks the signature, and says whether the rest of the header comes as records.
fn is_pipe_format(head: &[u8]) -> Result<bool> {
    let mut cursor = Cursor::new(head);
    match cursor.take(8) {
        Some(MAGIC) => Ok(cursor.u64().context(DAMAGED_HEADER)? == PIPE_HEADER_SIZE),
        Some(BIG_ENDIAN_MAGIC) => bail!(
            "it was recorded on a big-endian machine; only little-endian recordings can be read"
        ),
        Some(FIRST_GENERATION_MAGIC) => bail!(
            "it is a first-generation perf.data file (PERFFILE), which perf stopped writing in \
             2012; only the present format (PERFILE2) can be read"
        ),
        _ => bail!("it is not a perf.data file"),
    }
}

impl Stream {
    pub fn of_file(file: File) -> Result<Self> {
        let len = file.metadata()?.len();
        let header = map(&file, 0..FILE_HEADER_SIZE)?;
        if is_pipe_format(&header)? {
            let input = Input::File { file, unread: PIPE_HEADER_SIZE..len };
            return Ok(Self::new(Recording::default(), input));
        }
        let fields: Vec<u64> = words(&header).collect();
        let [_, _, attr_size, attrs_at, attrs_size, data_at, data_size, _, _, ref features @ ..] =
            fields[..]
        else {
            bail!(DAMAGED_HEADER);
        };
        let section = |offset: u64, size: u64| map(&file, offset..offset.saturating_add(size));

        let mut recording = Recording::default();
        ensure!(attr_size > 16, DAMAGED_HEADER);
        // Entries may share their ids, so a small file could claim very many.
        let mut id_bytes_left = len;
        for entry in section(attrs_at, attrs_size)?.chunks_exact(attr_size as usize) {
            let (attr, ids) = entry.split_at(entry.len() - 16);
            let mut ids = words(ids);
            let ids = section(ids.next().unwrap_or(0), ids.next().unwrap_or(0))?;
            id_bytes_left = id_bytes_left.checked_sub(ids.len() as u64).context(DAMAGED_HEADER)?;
            recording.add_event(Attr::parse(attr).context(DAMAGED_HEADER)?, &ids);
        }
        ensure!(!recording.events.is_empty(), DAMAGED_HEADER);

        // perf fills in the size of the data, and appends the features, when it ends.
        let is_set = |bit: &u64| {
            features.get(*bit as usize / 64).is_some_and(|it| it >> (bit % 64) & 1 == 1)
        };
        let data_end = data_at.saturating_add(data_size);
        let mut is_finished = data_size > 0 && data_end <= len;
        if is_finished {
            let table = section(data_end, 256 * 16)?;
            let mut table = Cursor::new(&table);
            for number in (0..256).filter(is_set) {
                let place = table.u64().zip(table.u64());
                is_finished &=
                    place.is_some_and(|(offset, size)| offset.saturating_add(size) <= len);
                if let Some((offset, size)) = place {
                    recording.add_feature(number, &section(offset, size)?);
                }
            }
        }
        let unread = data_at..if data_size > 0 { data_end.min(len) } else { len };
        let mut stream = Self::new(recording, Input::File { file, unread });
        stream.complete = is_finished;
        Ok(stream)
    }

    pub fn of_pipe(mut pipe: Box<dyn Read + Send>) -> Result<Self> {
        let mut head = Vec::new();
        pipe.by_ref().take(PIPE_HEADER_SIZE).read_to_end(&mut head)?;
        if is_pipe_format(&head)? {
            return Ok(Self::new(Recording::default(), Input::pipe(pipe)));
        }
        // A file has its names at its end, so it is needed whole.
        let mut copy = tempfile::tempfile().context("cannot make a temporary copy of it")?;
        std::io::copy(&mut head.as_slice().chain(pipe), &mut copy)?;
        Self::of_file(copy)
    }

    /// `perf record --threads` writes `data`, and `data.N` for each of its threads.
    pub fn of_folder(folder: &Path) -> Result<Self> {
        let mut stream = Self::of_file(File::open(folder.join("data"))?)?;
        let parts = (0..).map(|number| folder.join(format!("data.{number}")));
        for part in parts.take_while(|part| part.is_file()) {
            let file =
                File::open(&part).with_context(|| format!("cannot open {}", part.display()))?;
            stream.append(Input::File { unread: 0..file.metadata()?.len(), file });
        }
        Ok(stream)
    }
}
