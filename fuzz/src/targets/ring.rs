//! A piece is what a traced process does to one chunk of its ring between two polls.

use std::sync::atomic::Ordering::Relaxed;

use stackloom_model::{
    Batch, Collector, Cursor, Header, Kind, Nanos, Present, Replay, Tagged, Trace,
};
use stackloom_provider::simulation::{Body, Chunk, Head, LOG_ENTRIES, Simulation, tag};
use stackloom_provider::{Events, Options};

use crate::consumers::consume;
use crate::input::{joined, pieces, settings};

const FRESH: u8 = 1;
const CLOSED: u8 = 2;
const THREAD_ENDED: u8 = 4;
/// The chunk was taken earlier.
const CONTINUED: u8 = 8;
const FALSE_COUNTS: u8 = 16;
const NO_POLL: u8 = 32;
const NEW_GENERATION: u8 = 64;

pub fn seeds() -> Vec<Vec<u8>> {
    let (mut fields, mut present) = (Vec::new(), Vec::new());
    Tagged(&mut fields).list("sizes", |out| out.unsigned("", 3));
    Present { in_call: Some(5), ..Present::default() }.encode(&mut present);
    let news = |kind: u64| [kind, 1].map(u64::to_le_bytes).concat();
    let calls = [
        plain(tag::THREAD_START, 0),
        with_body(tag::FUNCTION, 3, 1 << 32 | 5, b"f", b"f.py"),
        plain(tag::CALL, 5),
        with_body(tag::FRAME, 3, 1 << 32 | 4, b"f", b"f.py"),
        with_body(tag::TASK, 0, 0, b"worker", b""),
        with_body(tag::MARK, 1, 9, b"step", &fields),
    ];
    let ends = [with_body(tag::MARK, 2, 9, b"step", b""), plain(tag::RETURN, 0)];
    let frames = [
        with_body(tag::PRESENT, 1, 7, &present, b""),
        with_body(tag::PRESENT_NEWS, 1, 7, &news(1), b""),
        with_body(tag::PRESENT_NEWS, 1, 7, &news(2), b""),
        with_body(tag::PRESENT, 0, 7, &present, b""),
        with_body(tag::NOTE, 0, 0, b"a note", b""),
    ];
    let piece = |index: u8, tid, flags, records: &[Vec<u8>]| {
        let base = 100 * u64::from(index);
        [&[index, tid, flags, 20][..], &base.to_le_bytes(), &records.concat()].concat()
    };
    let pieces = [
        piece(0, 1, FRESH | CLOSED, &calls),
        piece(1, 2, FRESH, &frames),
        piece(2, 1, CLOSED | THREAD_ENDED, &ends),
    ];
    [0, 2, 11].map(|choice| joined(&[choice, 0], &pieces)).into()
}

fn plain(tag: u8, argument: usize) -> Vec<u8> {
    Head::new(tag, argument, 10 * u64::from(tag)).0.to_le_bytes().into()
}

fn with_body(tag: u8, small: u32, large: u64, first: &[u8], second: &[u8]) -> Vec<u8> {
    let body = Body { small, large, first, second };
    let mut bytes = plain(tag, body.len());
    body.for_each_word(|word| bytes.extend(word.to_le_bytes()));
    bytes
}

pub fn run(input: &[u8]) -> usize {
    let ([choice, unwanted], rest) = settings(input);
    let events = Events::matching(|_, _, keyword| keyword >> 8 & u64::from(unwanted) == 0);
    let options = Options { events, frames: true, ..Options::default() };
    let mut simulation = Simulation::start(options).expect("shared memory can be made");
    let (mut out, mut now, mut batches) = (Collector::default(), 0, Vec::new());
    for mut piece in pieces(rest).map(Cursor::new) {
        let Some([index, tid, flags, pause]) = piece.array() else { continue };
        fill(&simulation, index, tid, flags, piece);
        now += 1 << (pause % 28);
        if flags & NO_POLL == 0 {
            let horizon = simulation.poll(&mut out, now);
            batches.push(drained(&mut out, horizon));
        }
        if flags & NEW_GENERATION != 0 {
            batches.push(drained(&mut out, Nanos::MAX));
            check_order(&std::mem::take(&mut batches));
            out.start_generation();
        }
    }
    simulation.finish(&mut out, now);
    batches.push(drained(&mut out, Nanos::MAX));
    check_order(&batches);
    consume(choice, |_| Ok(Box::new(Replay::new(Header::default(), batches))))
}

fn fill(simulation: &Simulation, index: u8, tid: u8, flags: u8, mut piece: Cursor) {
    let has = |flag| u32::from(flags & flag != 0);
    let ring = simulation.control().expect("the ring can be mapped");
    let chunk = simulation.chunk(usize::from(index % 16)).expect("the ring can be mapped");
    let (serial, base) = (simulation.serial(), piece.u64().unwrap_or(0));
    let words = std::iter::from_fn(|| piece.u64());
    let used = chunk.words.iter().zip(words).map(|(at, word)| at.store(word, Relaxed)).count();
    let ends = (has(CLOSED) * Chunk::CLOSED) | (has(THREAD_ENDED) * Chunk::THREAD_ENDED);
    chunk.state.store(used as u32 | ends, Relaxed);
    chunk.tid.store(tid.into(), Relaxed);
    chunk.fresh.store(has(FRESH), Relaxed);
    chunk.base.store(base, Relaxed);
    let taken = ring.taken.fetch_add(1 - has(CONTINUED), Relaxed) as usize;
    ring.log[taken % LOG_ENTRIES].store(u64::from(serial) << 32 | u64::from(index % 16), Relaxed);
    if flags & FALSE_COUNTS != 0 {
        let word = |at: usize| chunk.words[at].load(Relaxed);
        chunk.state.fetch_xor((word(0) >> 48) as u32, Relaxed);
        ring.taken.fetch_add((word(0) >> 16) as u32, Relaxed);
        simulation.drops().ring_full.store(word(1), Relaxed);
        simulation.drops().since.store(word(2), Relaxed);
        simulation.drops().too_many_threads.store(word(3), Relaxed);
    }
}

fn drained(out: &mut Collector, horizon: Nanos) -> Batch {
    let mut batch = Batch::default();
    out.drain(horizon, &mut batch);
    batch
}

/// A process cannot put the trace out of order, or give it ids that mean nothing.
fn check_order(batches: &[Batch]) {
    let mut trace = Trace::new(Header::default());
    batches.iter().for_each(|batch| trace.absorb(batch));
    let events = batches.iter().flat_map(|batch| &batch.events);
    let timely = events.filter(|event| !matches!(event.kind, Kind::Present { .. }));
    assert!(timely.inspect(|event| _ = trace.tables[event.thread]).is_sorted_by_key(|it| it.time));
}

#[test]
fn nonsense_is_counted() {
    let mut simulation = Simulation::start(Options::default()).unwrap();
    let mut out = Collector::default();
    fill(&simulation, 0, 1, CLOSED, Cursor::new(&[vec![0; 8], plain(15, 0)].concat()));
    simulation.poll(&mut out, 1000);
    let losses = drained(&mut out, Nanos::MAX).losses;
    let counts: Vec<_> = losses.iter().map(|lost| (lost.cause, lost.count)).collect();
    assert_eq!(counts, [(stackloom_model::Loss::Undecodable, 1)]);
}
