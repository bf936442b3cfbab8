//! Reads a log in blocks of whole lines, and has all cores parse them.

use std::io::{Cursor, Read};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::columns::Layout;
use crate::rows::Rows;

/// Also the longest line.
const BLOCK_BYTES: usize = 512 << 10;
const MOST_THREADS: usize = 8;

pub struct Log {
    pub layout: Layout,
    pub blocks: Vec<Rows>,
    pub skipped: u64,
    pub notes: Vec<String>,
    pub complete: bool,
}

struct Blocks<'a> {
    input: Box<dyn Read + Send + 'a>,
    /// What has been read and not yet given out.
    rest: Vec<u8>,
    count: usize,
}

impl Blocks<'_> {
    /// Replaces `block` with the next, and gives its number.
    fn next(&mut self, block: &mut Vec<u8>) -> Result<Option<usize>> {
        block.clear();
        block.append(&mut self.rest);
        let wanted = BLOCK_BYTES as u64;
        block.reserve(BLOCK_BYTES);
        if self.input.by_ref().take(wanted).read_to_end(block)? == BLOCK_BYTES {
            let last = memchr::memrchr(b'\n', block).or_else(|| memchr::memrchr(b'\r', block));
            let last = last.context("it has a line of over 512 KB, which no frame log has")?;
            self.rest.extend_from_slice(&block[last + 1..]);
            block.truncate(last + 1);
        }
        self.count += 1;
        Ok((!block.is_empty()).then_some(self.count))
    }
}

/// A block's rows, and what is needed to tell the user where they lie.
struct Parsed {
    number: usize,
    rows: Rows,
    lines: usize,
    /// Counted from the block's start.
    line_of_fault: usize,
    /// Its last row is skipped and has no line end.
    ends_in_cut_row: bool,
}

fn count_lines(text: &[u8]) -> usize {
    match memchr::memchr_iter(b'\n', text).count() {
        0 => memchr::memchr_iter(b'\r', text).count(),
        count => count,
    }
}

pub fn parse(input: impl Read + Send) -> Result<Log> {
    // Text without the mark of UTF-16 passes as it is.
    let mut input = DecodeReaderBytesBuilder::new().utf8_passthru(true).build(input);
    let mut head = Vec::new();
    input.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut head)?;
    let is_small = head.len() < BLOCK_BYTES;
    let start = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head);
    let layout = Layout::find(start).context("it has no row of headings")?;
    let (first_line, body) = (1 + count_lines(&start[..layout.body]), &start[layout.body..]);

    let blocks = Mutex::new(Blocks {
        input: Box::new(Cursor::new(body).chain(input)),
        rest: Vec::new(),
        count: 0,
    });
    let work = || -> Result<Vec<Parsed>> {
        let (mut parsed, mut text) = (Vec::new(), Vec::new());
        loop {
            let next = blocks.lock().expect("no thread panicked").next(&mut text)?;
            let Some(number) = next else { return Ok(parsed) };
            let lines = count_lines(&text);
            let rows = Rows::parse(&text, lines, &layout);
            let fault = rows.first_fault.as_ref().map(|fault| fault.0);
            let last_line = memchr::memrchr2(b'\n', b'\r', &text).map_or(0, |end| end + 1);
            parsed.push(Parsed {
                number,
                lines,
                line_of_fault: count_lines(&text[..fault.unwrap_or(0)]),
                ends_in_cut_row: Rows::parse(&text[last_line..], 0, &layout).skipped > 0,
                rows,
            });
        }
    };
    let threads =
        if is_small { 1 } else { std::thread::available_parallelism().map_or(1, usize::from) };
    let mut parsed = std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads.min(MOST_THREADS)).map(|_| scope.spawn(work)).collect();
        let mut parsed = work()?;
        for other in others {
            parsed.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        anyhow::Ok(parsed)
    })?;
    parsed.sort_by_key(|block| block.number);
    conclude(layout, parsed, first_line)
}

/// A few rows may be notes, totals or damage. If most are wrong, the log has been misunderstood.
fn conclude(layout: Layout, parsed: Vec<Parsed>, first_line: usize) -> Result<Log> {
    let read: usize = parsed.iter().map(|block| block.rows.rows.len()).sum();
    let skipped: u64 = parsed.iter().map(|block| block.rows.skipped).sum();
    let (mut line, mut notes) = (first_line, Vec::new());
    for block in &parsed {
        if let Some((_, cause)) = &block.rows.first_fault {
            let fault = format!("line {} is not a frame: {cause}", line + block.line_of_fault);
            if skipped > read as u64 {
                bail!(
                    "{fault}\nSave the log as CSV again, with one kind of separator and of decimal mark."
                );
            }
            notes.push(fault);
            break;
        }
        line += block.lines;
    }
    ensure!(read > 0, "it has headings but no frames; did the program present any?");
    let complete = !parsed.last().is_some_and(|block| block.ends_in_cut_row);
    let blocks = parsed.into_iter().map(|block| block.rows).collect();
    Ok(Log { layout, blocks, skipped, notes, complete })
}
