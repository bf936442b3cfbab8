//! A piece is a record of an `.etl` file, and an empty one starts the buffer of another CPU.

use std::process::Command;

use stackloom_symbols::pe::PeSearch;

use crate::consumers::consume;
use crate::input::{file_with, joined, pieces, settings};

const WHOLE_FILE: u8 = 0xff;
const BUFFER_HEADER: usize = 72;

/// The tests' writer of `.etl` files is in Python.
pub fn seeds() -> Vec<Vec<u8>> {
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
    let mut python = Command::new("python3");
    python.current_dir(root).env("PYTHONPATH", "tests").arg("fuzz/etl_seeds.py");
    let output = python.output().expect("python3 runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let seeds: Vec<Vec<Vec<u8>>> = serde_json::from_slice(&output.stdout).expect("it prints JSON");
    let form = |pieces: &[_]| if pieces.len() == 1 { WHOLE_FILE } else { 0 };
    seeds.iter().flat_map(|seed| [0, 2].map(|choice| joined(&[choice, form(seed)], seed))).collect()
}

pub fn run(input: &[u8]) -> usize {
    let ([choice, form], rest) = settings(input);
    let file = file_with(&if form == WHOLE_FILE { rest.into() } else { log(rest) });
    consume(choice, |needs| {
        stackloom_etl::open(vec![(String::new(), file)], needs, PeSearch::default())
    })
}

fn log(input: &[u8]) -> Vec<u8> {
    let records: Vec<_> = pieces(input).collect();
    let buffers = records.split(|record| record.is_empty()).enumerate();
    buffers.flat_map(|(number, records)| buffer(number as u8 % 2, records)).collect()
}

fn buffer(cpu: u8, records: &[&[u8]]) -> Vec<u8> {
    let mut bytes = vec![0; BUFFER_HEADER];
    for record in records.iter().filter(|record| record.len() >= 8) {
        let is_kernels = record[3] == 0xc0 && matches!(record[2], 1..=4 | 0x10 | 0x11);
        let size_at = bytes.len() + if is_kernels { 4 } else { 0 };
        bytes.extend(*record);
        bytes[size_at..][..2].copy_from_slice(&(record.len() as u16).to_le_bytes());
        bytes.resize(bytes.len().next_multiple_of(8), 0);
    }
    let size = (bytes.len() as u32).to_le_bytes();
    bytes[..4].copy_from_slice(&size);
    bytes[48..52].copy_from_slice(&size);
    bytes[40] = cpu;
    bytes
}
