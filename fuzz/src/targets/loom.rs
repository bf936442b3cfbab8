//! A piece is a chunk of a `.loom` trace.

#[path = "../../../crates/core/store/tests/store/framing.rs"]
mod framing;
#[path = "../../../crates/core/store/tests/store/synthetic.rs"]
#[allow(dead_code, reason = "the store's own tests use the rest")]
mod synthetic;

use crate::consumers::consume;
use crate::input::{joined, pieces, settings};

const WHOLE_FILE: u8 = 0xff;

pub fn seeds() -> Vec<Vec<u8>> {
    let story = include_bytes!("../../../tests/fixtures/version-1.loom").to_vec();
    let generations = include_bytes!("../../../tests/fixtures/version-1-generations.loom").to_vec();
    let (short, long) = (synthetic::written(1, 2, 3).0, synthetic::written(2, 1, 20).0);
    let mut seeds = vec![[&[0, WHOLE_FILE], &story[..]].concat()];
    for chunks in [story, generations, short, long].map(|trace| framing::unpacked(&trace)) {
        seeds.extend([0, 2, 11].map(|choice| joined(&[choice, 0], &chunks)));
    }
    seeds
}

pub fn run(input: &[u8]) -> usize {
    let ([choice, form], rest) = settings(input);
    let trace = if form == WHOLE_FILE { rest } else { &framing::framed(pieces(rest)) };
    consume(choice, |_| Ok(Box::new(synthetic::open(trace)?)))
}
