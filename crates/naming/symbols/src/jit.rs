//! Names of code made at run time, from the perf maps and jitdump files that runtimes write.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};

use stackloom_model::LateFunction;

use crate::bytes::{c_string, u32_at, u64_at};
use crate::demangle;

/// Of each file. The rest is ignored.
const MAX_FILE_SIZE: u64 = 1 << 30;
/// A line of a perf map, or a jitdump record up to the end of its name, is no longer than this.
const WINDOW: u64 = 64 << 10;

const JITDUMP_MAGIC: u32 = 0x4a69_5444;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;

#[derive(Clone)]
pub(crate) struct JitSymbol {
    pub start: u64,
    pub end: u64,
    pub name: Box<str>,
}

/// A file that may still be growing.
struct Tail {
    file: File,
    position: u64,
}

impl Tail {
    fn window(&mut self) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        self.file.seek(SeekFrom::Start(self.position)).ok().filter(|&at| at < MAX_FILE_SIZE)?;
        (&self.file).take(WINDOW).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }
}

#[derive(Default)]
pub(crate) struct JitCode {
    symbols: BTreeMap<u64, JitSymbol>,
    /// Code that takes the place of earlier code, with the time at which it does.
    replacements: VecDeque<(u64, JitSymbol)>,
    perf_map: Option<Tail>,
    jitdump: Option<Tail>,
}

impl JitCode {
    pub fn has_perf_map(&self) -> bool {
        self.perf_map.is_some()
    }

    pub fn set_perf_map(&mut self, file: File) {
        self.perf_map = Some(Tail { file, position: 0 });
    }

    pub fn set_jitdump(&mut self, file: File) {
        self.jitdump = Some(Tail { file, position: 0 });
        self.read_jitdump();
    }

    /// Reads what the runtime has written since the last call, if the address has no name yet.
    pub fn find(&mut self, address: u64) -> Option<&JitSymbol> {
        if self.known(address).is_none() {
            self.read();
        }
        self.known(address)
    }

    pub fn read(&mut self) {
        self.read_jitdump();
        self.read_perf_map();
    }

    /// When [`Self::advance`] next has work to do.
    pub fn next_change(&self) -> Option<u64> {
        self.replacements.front().map(|replacement| replacement.0)
    }

    pub fn advance(&mut self, time: u64) {
        while let Some((_, symbol)) = self.replacements.pop_front_if(|next| next.0 <= time) {
            self.insert(symbol);
        }
    }

    pub fn has_name(&self, address: u64) -> bool {
        self.known(address).is_some()
    }

    fn known(&self, address: u64) -> Option<&JitSymbol> {
        self.overlapping(address, address.saturating_add(1))
    }

    fn overlapping(&self, start: u64, end: u64) -> Option<&JitSymbol> {
        self.symbols.range(..end).next_back().map(|entry| entry.1).filter(|last| last.end > start)
    }

    fn insert(&mut self, symbol: JitSymbol) {
        while let Some(old) = self.overlapping(symbol.start, symbol.end).map(|old| old.start) {
            self.symbols.remove(&old);
        }
        self.symbols.insert(symbol.start, symbol);
    }

    fn read_perf_map(&mut self) -> Option<()> {
        loop {
            let tail = self.perf_map.as_mut()?;
            let window = tail.window()?;
            let lines = &window[..=memchr::memrchr(b'\n', &window)?];
            tail.position += lines.len() as u64;
            for symbol in String::from_utf8_lossy(lines).lines().filter_map(parse_line) {
                self.insert(symbol);
            }
        }
    }

    fn read_jitdump(&mut self) -> Option<()> {
        loop {
            let tail = self.jitdump.as_mut()?;
            let window = tail.window()?;
            if tail.position == 0 {
                u32_at(&window, 0).filter(|&magic| magic == JITDUMP_MAGIC)?;
                tail.position = u32_at(&window, 8).filter(|&size| size > 0)?.into();
                continue;
            }
            // A record that is longer than a window has all that is needed at its start.
            let is_whole = |at: usize, size: usize| {
                size >= 16
                    && (at + size <= window.len() || at == 0 && window.len() as u64 == WINDOW)
            };
            let mut at = 0;
            while let Some(size) =
                u32_at(&window, at + 4).filter(|&size| is_whole(at, size as usize))
            {
                self.add_record(&window[at..window.len().min(at + size as usize)]);
                at += size as usize;
            }
            self.jitdump.as_mut().filter(|_| at > 0)?.position += at as u64;
        }
    }

    fn add_record(&mut self, record: &[u8]) -> Option<()> {
        let long = |at: usize| u64_at(record, at);
        let (start, size, name) = match u32_at(record, 0)? {
            CODE_LOAD => {
                (long(32)?, long(40)?, String::from_utf8_lossy(c_string(record, 56)).into())
            }
            CODE_MOVE => {
                let old = long(32)?;
                let replacements = self.replacements.iter().rev().map(|entry| &entry.1);
                let moved = replacements.chain(self.known(old)).find(|code| code.start == old)?;
                (long(40)?, long(48)?, moved.name.clone())
            }
            _ => return None,
        };
        let symbol = JitSymbol { start, end: start.checked_add(size.max(1))?, name };
        match self.overlapping(symbol.start, symbol.end) {
            Some(_) => self.replacements.push_back((long(8)?, symbol)),
            None => self.insert(symbol),
        }
        Some(())
    }
}

pub(crate) fn perf_map_path(pid: u32) -> String {
    format!("/tmp/perf-{pid}.map")
}

pub(crate) fn read_whole_perf_map(file: File) -> Vec<LateFunction> {
    let mut code = JitCode::default();
    code.set_perf_map(file);
    code.read();
    let function =
        |JitSymbol { start, end, name }| LateFunction { start, end, name: demangle(&name).into() };
    code.symbols.into_values().map(function).collect()
}

/// `START SIZE name`, in hex.
fn parse_line(line: &str) -> Option<JitSymbol> {
    let number = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    let (start, rest) = line.split_once(' ')?;
    let (size, name) = rest.split_once(' ')?;
    let start = number(start)?;
    Some(JitSymbol { start, end: start.checked_add(number(size)?.max(1))?, name: name.into() })
}

/// The qualified name and the file in a name that `python -X perf` wrote.
pub(crate) fn python_function(symbol: &str) -> Option<(&str, &str)> {
    symbol.strip_prefix("py::")?.split_once(':')
}
