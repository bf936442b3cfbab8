//! Puts a heap sampler's records together into its messages. Naming their stacks is left to the
//! recorder's owner.

use rustc_hash::FxHashMap;
use stackloom_model::{Loss, Nanos, ThreadId};

use super::output::Output;
use super::stream::{ProcessState, Stream};
use crate::clock::Scale;
use crate::heap::{FIRST_PART, LAST_PART};
use crate::record::{Body, Head, tag};

/// More than the code and the stack that one sample can bring.
const MAX_MESSAGE_BYTES: usize = 20 << 20;
const MAX_THREADS: usize = 4096;

/// Called with a sampler's number and its pid as it is found. A process that has just started waits
/// meanwhile, so its mappings can be read however short its life.
pub type OnSampler = Box<dyn FnMut(u64, u32) + Send>;

pub struct HeapNews {
    /// Tells a sampler from that of the program which its process ran before.
    pub sampler: u64,
    pub time: Nanos,
    pub thread: ThreadId,
    /// An encoded [`crate::heap::Message`]. `None` once the process has ended or run `exec`.
    pub message: Option<Vec<u8>>,
}

pub struct HeapStream {
    sampler: u64,
    partial: Vec<u8>,
    /// Only for their names. By the id that each thread has for itself.
    threads: FxHashMap<u32, Stream>,
    last_tid: Option<u32>,
    last_time: Nanos,
}

impl HeapStream {
    pub fn new(sampler: u64) -> Self {
        let threads = FxHashMap::default();
        Self { sampler, partial: Vec::new(), threads, last_tid: None, last_time: 0 }
    }

    /// As [`Stream::decode`].
    pub fn decode(
        &mut self,
        words: &[u64],
        base: u64,
        scale: Scale,
        process: &mut ProcessState,
        output: &mut Output,
    ) -> usize {
        let mut rest = words;
        while let Some((&word, after)) = rest.split_first() {
            let head = Head(word);
            let time = scale.time(base.wrapping_add(head.elapsed()));
            if time > output.limit {
                break;
            }
            self.last_time = self.last_time.max(time).max(output.floor);
            let Some((body, after)) = Body::split(head, after) else {
                output.collector.lose(Loss::Undecodable, 1, self.last_time, self.last_time);
                rest = &[];
                break;
            };
            match head.tag() {
                tag::NOTE => process.note(&String::from_utf8_lossy(body.first), output),
                tag::HEAP | tag::HEAP_AGAIN => self.part(body, process, output),
                _ => output.collector.lose(Loss::Undecodable, 1, self.last_time, self.last_time),
            }
            rest = after;
        }
        output.words += words.len() - rest.len();
        words.len() - rest.len()
    }

    fn part(&mut self, body: Body, process: &ProcessState, output: &mut Output) {
        if body.small & FIRST_PART != 0 {
            self.partial.clear();
        }
        if self.partial.len() < MAX_MESSAGE_BYTES {
            self.partial.extend_from_slice(body.first);
        }
        if body.small & LAST_PART != 0 {
            let message = std::mem::take(&mut self.partial);
            self.tell(body.large as u32, Some(message), process, output);
        }
    }

    pub fn end(&mut self, process: &ProcessState, output: &mut Output) {
        self.last_time = self.last_time.max(output.limit);
        self.tell(self.last_tid.unwrap_or_default(), None, process, output);
    }

    fn tell(
        &mut self,
        tid: u32,
        message: Option<Vec<u8>>,
        process: &ProcessState,
        output: &mut Output,
    ) {
        if self.threads.len() >= MAX_THREADS {
            self.threads.clear();
        }
        let mut thread = ThreadId::NONE;
        if message.is_some() || self.last_tid.is_some() {
            let stream = self.threads.entry(tid).or_insert_with(|| Stream::new(process, tid));
            stream.prepare(process, output);
            (thread, self.last_tid) = (stream.thread(), Some(tid));
        }
        output.heap.push(HeapNews { sampler: self.sampler, time: self.last_time, thread, message });
    }
}
