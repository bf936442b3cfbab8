//! How long the GPU ran each process's work.
//!
//! A context queues packets on an engine, which runs them one at a time. With hardware scheduling
//! the kernel sees no engine queue, and each hardware queue is followed as an engine of its own.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::Nanos;

/// A longer queue means that completions are being missed.
const LONGEST_QUEUE: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Engine {
    Node(Node),
    HardwareQueue(u64),
}

/// An adapter and an ordinal.
type Node = (u64, u64);

#[derive(Clone, Copy)]
struct Context {
    node: Node,
    engine: Engine,
    pid: Option<u32>,
}

/// A process, and whether video engines are meant.
type Account = (u32, bool);

struct Packet {
    context: u64,
    sequence: u64,
    /// None for a wait, which only holds up the packets behind it.
    account: Option<Account>,
}

/// Since the process's last frame.
#[derive(Default)]
struct Work {
    running: u32,
    running_since: Nanos,
    first: Option<Nanos>,
    last: Nanos,
    busy: Nanos,
}

pub struct FrameWork {
    /// From the first work to the last.
    pub span: Option<(Nanos, Nanos)>,
    pub busy: Nanos,
    pub video_busy: Nanos,
}

#[derive(Default)]
pub struct Gpu {
    adapters: FxHashMap<u64, u64>,
    video_nodes: FxHashSet<Node>,
    contexts: FxHashMap<u64, Context>,
    queues: FxHashMap<Engine, VecDeque<Packet>>,
    work: FxHashMap<Account, Work>,
}

impl Gpu {
    pub fn add_device(&mut self, device: u64, adapter: u64) {
        self.adapters.insert(device, adapter);
    }

    pub fn add_video_node(&mut self, node: Node) {
        self.video_nodes.insert(node);
    }

    pub fn add_context(&mut self, context: u64, device: u64, ordinal: u64, pid: Option<u32>) {
        let node = (self.adapters.get(&device).copied().unwrap_or(0), ordinal);
        self.contexts.insert(context, Context { node, engine: Engine::Node(node), pid });
    }

    pub fn add_hardware_queue(&mut self, context: u64, queue: u64) {
        if let Some(&parent) = self.contexts.get(&context) {
            self.contexts.insert(queue, Context { engine: Engine::HardwareQueue(queue), ..parent });
        }
    }

    pub fn remove_context(&mut self, context: u64) {
        self.contexts.remove(&context);
    }

    /// A rundown does not say whose a context is, but its first packet does.
    pub fn claim(&mut self, context: u64, pid: u32) {
        self.contexts.entry(context).and_modify(|context| context.pid = context.pid.or(Some(pid)));
    }

    pub fn is_hardware_queue(&self, context: u64) -> bool {
        self.contexts.get(&context).is_some_and(|of| matches!(of.engine, Engine::HardwareQueue(_)))
    }

    pub fn enqueue(&mut self, context: u64, sequence: u64, is_wait: bool, time: Nanos) {
        let Some(&Context { node, engine, pid }) = self.contexts.get(&context) else { return };
        let account = pid.filter(|_| !is_wait).map(|pid| (pid, self.video_nodes.contains(&node)));
        let queue = self.queues.entry(engine).or_default();
        if queue.len() < LONGEST_QUEUE {
            queue.push_back(Packet { context, sequence, account });
            if queue.len() == 1 {
                self.start(account, time);
            }
        }
    }

    pub fn complete(&mut self, context: u64, sequence: u64, time: Nanos) -> Option<()> {
        let queue = self.queues.get_mut(&self.contexts.get(&context)?.engine)?;
        let index = queue.iter().position(|of| (of.context, of.sequence) == (context, sequence))?;
        // Some drivers report a wait's end before that of the work ahead of it.
        if index > 0 && queue[index].account.is_none() {
            return queue.remove(index).map(drop);
        }
        // Any packets before it have ended unseen.
        let ran = queue.drain(..=index).next()?.account;
        let next = queue.front().and_then(|packet| packet.account);
        if let Some(work) = ran.and_then(|account| self.work.get_mut(&account)) {
            work.running -= 1;
            if work.running == 0 {
                work.count_up_to(time);
            }
        }
        self.start(next, time);
        Some(())
    }

    fn start(&mut self, account: Option<Account>, time: Nanos) {
        let Some(account) = account else { return };
        let work = self.work.entry(account).or_default();
        work.running += 1;
        if work.running == 1 {
            work.running_since = time;
            work.first.get_or_insert(time);
        }
    }

    /// Ends the process's frame. Nothing if none of its packets were ever seen.
    pub fn close_frame(&mut self, pid: u32, time: Nanos) -> Option<FrameWork> {
        let mut close = |is_video| self.work.get_mut(&(pid, is_video)).map(|work| work.close(time));
        let (other, video) = (close(false), close(true));
        other.or(video)?;
        let ((span, busy), (_, video_busy)) =
            (other.unwrap_or_default(), video.unwrap_or_default());
        Some(FrameWork { span, busy, video_busy })
    }
}

impl Work {
    fn count_up_to(&mut self, time: Nanos) {
        self.busy += time.saturating_sub(self.running_since);
        (self.running_since, self.last) = (time, time);
    }

    /// A packet that is still running is split between the two frames.
    fn close(&mut self, time: Nanos) -> (Option<(Nanos, Nanos)>, Nanos) {
        if self.running > 0 {
            self.count_up_to(time);
        }
        let first = std::mem::replace(&mut self.first, (self.running > 0).then_some(time));
        (first.map(|first| (first, self.last)), std::mem::take(&mut self.busy))
    }
}
