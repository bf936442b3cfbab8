//! The requests that a Python server answers in a protocol that cannot be read, such as TLS.
//!
//! Received bytes may be a request. They were one if the server then sends something from within
//! the function in which it serves requests, and its name is the handler that stacks showed
//! meanwhile. A range needs its name as it begins, so all events are held back for a short time.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::{Collector, Nanos};

use super::handlers::{Handlers, Runner};
use super::records::Head;
use super::request_events::{RequestEvents, Sender};
use super::requests::SILENCE;

const UNKNOWN_HANDLER: &str = "[unknown handler]";
/// A request that has lasted this long is named by what has been seen of it so far.
const PATIENCE: Nanos = 80_000_000;
/// A handler is remembered for this long.
const MEMORY: Nanos = 1_000_000_000;

/// From the first bytes that were received to the last of the reply.
struct Turn {
    reader: Sender,
    began: Nanos,
    /// Who replied, and when the latest of that was sent.
    reply: Option<(Sender, Runner, Nanos)>,
    /// Something else was sent since, such as a part of a handshake.
    is_doubtful: bool,
    range: Range,
}

enum Range {
    Undecided,
    Begun {
        number: u64,
        name: Arc<str>,
    },
    /// Nothing showed in time that it is a request.
    None,
}

#[derive(Default)]
pub struct OpaqueRequests {
    /// By process and by the socket's inode.
    turns: FxHashMap<(u32, u64), Turn>,
    /// With the time at which each was found to be over. The stacks are yet to be looked at.
    over: Vec<(Turn, Nanos)>,
    handlers: Handlers,
    /// The processes that have answered such a request.
    servers: FxHashSet<u32>,
}

impl OpaqueRequests {
    pub fn received(&mut self, head: &Head, inode: u64) {
        let goes_on = |turn: &Turn| {
            turn.reply.is_none() && !turn.is_doubtful && !matches!(turn.range, Range::None)
        };
        if self.turns.get(&(head.pid, inode)).is_some_and(goes_on) {
            return;
        }
        self.close(head.pid, inode, head.time);
        let turn = Turn {
            reader: Sender::of(head),
            began: head.time,
            reply: None,
            is_doubtful: false,
            range: Range::Undecided,
        };
        self.turns.insert((head.pid, inode), turn);
    }

    pub fn sent(&mut self, head: &Head, inode: u64, sender: Option<Sender>, out: &Collector) {
        let Some(turn) = self.turns.get_mut(&(head.pid, inode)) else { return };
        match (sender, &mut turn.reply) {
            (Some(sender), _) if self.handlers.inside(sender.stack, &out.names).is_serving => {
                let runner = Runner::of(head.pid, head.tid, sender.task, &out.names);
                turn.reply = Some((sender, runner, head.time));
                self.servers.insert(head.pid);
            }
            (None, Some((.., latest))) => *latest = head.time,
            _ => turn.is_doubtful = true,
        }
    }

    /// The socket is closed, or its protocol has been recognised after all.
    pub fn close(&mut self, pid: u32, inode: u64, time: Nanos) {
        if !self.turns.is_empty() {
            self.over.extend(self.turns.remove(&(pid, inode)).map(|turn| (turn, time)));
        }
    }

    pub fn is_open(&self, pid: u32, inode: u64) -> bool {
        self.turns.contains_key(&(pid, inode))
    }

    pub fn forget_process(&mut self, pid: u32) {
        self.servers.remove(&pid);
    }

    /// Looks at the pending events from number `first_new` on, and reports what is settled up to
    /// `reached`. Returns the earliest time that a later event may need.
    pub fn settle(
        &mut self,
        first_new: usize,
        reached: Nanos,
        events: &mut RequestEvents,
        out: &mut Collector,
    ) -> Option<Nanos> {
        if self.turns.is_empty() && self.over.is_empty() {
            return None;
        }
        let (pending, names) = out.pending_with_names();
        for event in pending[first_new..].iter().filter(|event| !event.stack.is_none()) {
            self.handlers.observe(event, names);
        }
        let is_over = |_: &(u32, u64), turn: &mut Turn| match &turn.reply {
            Some((.., latest)) => reached >= latest + SILENCE,
            None => matches!(turn.range, Range::None),
        };
        self.over.extend(self.turns.extract_if(is_over).map(|(_, turn)| (turn, reached)));
        self.over.sort_by_key(|(turn, _)| turn.began);
        for (turn, time) in self.over.drain(..) {
            turn.end(time, &mut self.handlers, events, out);
        }

        let is_due = |turn: &&mut Turn| {
            matches!(turn.range, Range::Undecided) && reached >= turn.began + PATIENCE
        };
        let mut due: Vec<_> = self.turns.values_mut().filter(is_due).collect();
        due.sort_by_key(|turn| turn.began);
        for turn in due {
            let Sender { pid, tid, .. } = turn.reader;
            let replier = turn.reply.as_ref().map(|(_, runner, _)| runner.clone());
            let runner = replier.or_else(|| self.handlers.claim(pid, tid, turn.began));
            turn.range = Range::None;
            if runner.is_some() || !turn.is_doubtful && self.servers.contains(&pid) {
                let span = (turn.began, Nanos::MAX);
                turn.begin(runner.and_then(|it| self.handlers.handler(&it, span)), events, out);
            }
        }
        self.handlers.forget_before(reached.saturating_sub(MEMORY));
        let needed = |turn: &Turn| match turn.range {
            Range::Undecided => Some(turn.began),
            _ => turn.reply.as_ref().map(|(.., latest)| *latest),
        };
        self.turns.values().filter_map(needed).min()
    }
}

impl Turn {
    fn begin(
        &mut self,
        handler: Option<Arc<str>>,
        events: &mut RequestEvents,
        out: &mut Collector,
    ) {
        let name = handler.unwrap_or_else(|| UNKNOWN_HANDLER.into());
        let number = events.begin(self.reader, self.began, &name, None, out);
        self.range = Range::Begun { number, name };
    }

    fn end(
        mut self,
        time: Nanos,
        handlers: &mut Handlers,
        events: &mut RequestEvents,
        out: &mut Collector,
    ) {
        let mut ending = (self.reader, time);
        if let Some((sender, runner, latest)) = self.reply.take() {
            if matches!(self.range, Range::Undecided) {
                self.begin(handlers.handler(&runner, (self.began, latest)), events, out);
            }
            handlers.has_replied(&runner, latest);
            ending = (sender, latest);
        }
        if let Range::Begun { number, name } = &self.range {
            events.end(ending.0, ending.1.max(self.began), name, *number, None, out);
        }
    }
}
