//! The pickles that pass between a Celery worker and a process of its pool.

use std::sync::Arc;

use crate::shapes::Shapes;

/// The first item of each message, as billiard numbers them.
const READY: u8 = 1;
const TASK: u8 = 2;
/// What a job calls. Its first argument is the task's name.
const TRACERS: [&[u8]; 2] = [b"fast_trace_task", b"trace_task_ret"];
const LENGTH_SIZE: usize = 4;

const PROTO: u8 = 0x80;
const FRAME: u8 = 0x95;
const BININT1: u8 = b'K';
const MARK: u8 = b'(';
const SHORT_BINUNICODE: u8 = 0x8c;
const BINUNICODE: u8 = b'X';
/// No more opcodes than this lie between a function's name and the tuple of its arguments.
const MOST_BEFORE_ARGUMENTS: usize = 6;

#[derive(Debug, PartialEq)]
pub enum PoolMessage {
    /// With the name under which the task was registered.
    Task(Arc<str>),
    Result,
}

impl PoolMessage {
    /// `bytes` are the start of a message, with or without its length.
    pub fn parse(bytes: &[u8], shapes: &mut Shapes) -> Option<Self> {
        let pickle =
            if bytes.first() == Some(&PROTO) { bytes } else { bytes.get(LENGTH_SIZE..)? };
        let items = match pickle {
            [PROTO, _, FRAME, framed @ ..] => framed.get(size_of::<u64>()..)?,
            [PROTO, _, items @ ..] => items,
            _ => return None,
        };
        match items {
            [BININT1, READY, ..] => Some(Self::Result),
            [BININT1, TASK, job @ ..] => {
                let find = |tracer| Some(memchr::memmem::find(job, tracer)? + tracer.len());
                let arguments = &job[TRACERS.into_iter().find_map(find)?..];
                Some(Self::Task(shapes.task(first_string(arguments))))
            }
            _ => None,
        }
    }
}

fn first_string(arguments: &[u8]) -> Option<&str> {
    let mark = arguments.iter().take(MOST_BEFORE_ARGUMENTS).position(|&opcode| opcode == MARK)?;
    let (&[SHORT_BINUNICODE, length, ref text @ ..]
    | &[BINUNICODE, length, 0, 0, 0, ref text @ ..]) = &arguments[mark + 1..]
    else {
        return None;
    };
    str::from_utf8(text.get(..length.into())?).ok()
}
