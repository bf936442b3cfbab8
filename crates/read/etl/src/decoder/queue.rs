//! Holds events, in time order, until their stacks have come.
//!
//! A stack follows its event in up to two records. The kernel half comes at once. The user half is
//! walked only when the thread leaves the kernel: it names the first of the thread's events in
//! there, and holds for all up to its own time.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use stackloom_model::{ByteRange, Collector, Event, Kind, Nanos};

use crate::Catalog;
use crate::catalog::RawStackId;
use crate::kernel::STACK_PATIENCE;

/// Past either limit the oldest event leaves with what it has.
const MOST_EVENTS: usize = 500_000;
const MOST_BYTES: usize = 60 << 20;
/// How far back a stack looks among the events that could own it.
const MOST_CANDIDATES: usize = 256;

#[derive(Default)]
pub struct Held {
    /// Its spans have only their lengths.
    pub event: Event,
    pub tid: Option<u32>,
    /// Whose addresses the stack has. A new process's start has the stack of its parent.
    pub pid: Option<u32>,
    /// Where a sample found the thread.
    pub address: u64,
    /// It goes on into user frames where Windows wrote both halves as one.
    pub kernel: RawStackId,
    pub user: RawStackId,
    pub awaits_user_half: bool,
}

#[derive(Default)]
pub struct Queue {
    held: VecDeque<Held>,
    /// How many events have left, which makes positions into lasting numbers.
    released: usize,
    /// The payloads and attributes of the held events.
    bytes: VecDeque<u8>,
    /// By tid, the numbers of the events that await a user half.
    in_kernel: FxHashMap<u32, VecDeque<usize>>,
    /// By tid, the last user half and when it was walked. A late one is known ahead of that time.
    user_halves: FxHashMap<u32, (Nanos, RawStackId)>,
}

impl Queue {
    /// `bytes` are the payload and the attributes, one after the other.
    #[inline]
    pub fn push(&mut self, held: Held, bytes: &[u8]) {
        self.held.push_back(held);
        if !bytes.is_empty() {
            self.bytes.extend(bytes);
        }
    }

    /// Gives `stack` to the event that `tid` logged at `time`, and returns that event.
    pub fn join(
        &mut self,
        (time, walked): (Nanos, Nanos),
        (pid, tid): (u32, u32),
        stack: RawStackId,
        catalog: &mut Catalog,
    ) -> Option<&mut Held> {
        let frames = catalog.raw_stacks.get(stack);
        let is_kernel = catalog.is_kernel(*frames.first()?);
        // The threads of Idle and System have no user side.
        let is_half = is_kernel && catalog.is_kernel(*frames.last()?) && pid > 4;
        if !is_kernel {
            self.leave_kernel(tid, walked, stack);
            self.user_halves.insert(tid, (walked, stack));
        }

        let end = match self.held.back() {
            Some(last) if last.event.time <= time => self.held.len(),
            _ => self.held.partition_point(|held| held.event.time <= time),
        };
        let same_time = |index: &usize| self.held[*index].event.time == time;
        let mut candidates =
            (0..end).rev().take(MOST_CANDIDATES).take_while(same_time).filter(|&index| {
                let held = &self.held[index];
                held.tid.is_none_or(|own| own == tid)
                    && !matches!(held.event.kind, Kind::Present { .. })
            });
        // The clock is coarse enough for several events of a thread to share a time.
        let half = |held: &Held| if is_kernel { held.kernel } else { held.user };
        let lacking = candidates.clone().filter(|&index| half(&self.held[index]).is_empty());
        let index = lacking
            .max_by_key(|&index| (self.held[index].tid.is_some(), index))
            .or_else(|| candidates.next())?;

        let held = &mut self.held[index];
        held.pid = Some(pid).filter(|&pid| pid != u32::MAX);
        if !is_kernel {
            held.user = if held.user.is_empty() { stack } else { held.user };
        } else if held.kernel.is_empty() {
            held.kernel = stack;
            let known = self.user_halves.get(&tid).filter(|known| is_half && time < known.0);
            held.user = known.map_or(held.user, |known| known.1);
            held.awaits_user_half = is_half && held.user.is_empty();
            if held.awaits_user_half {
                self.in_kernel.entry(tid).or_default().push_back(self.released + index);
            }
        } else if held.kernel != stack && catalog.raw_stacks.get(held.kernel).len() < 1024 {
            // Windows 7 writes a long kernel stack in pieces.
            held.kernel = catalog.raw_stacks.join(held.kernel, stack);
            held.awaits_user_half &= is_half;
        }
        Some(held)
    }

    /// The thread's events up to `time` get `user` as their user half, or none if it is empty.
    pub fn leave_kernel(&mut self, tid: u32, time: Nanos, user: RawStackId) {
        let Some(waiting) = self.in_kernel.get_mut(&tid) else { return };
        while let Some(&number) = waiting.front() {
            if let Some(index) = number.checked_sub(self.released) {
                let held = &mut self.held[index];
                if held.event.time > time {
                    break;
                }
                if std::mem::take(&mut held.awaits_user_half) {
                    held.user = user;
                }
            }
            waiting.pop_front();
        }
    }

    pub fn latest_of(&mut self, tid: Option<u32>) -> Option<&mut Held> {
        self.held.iter_mut().rev().take(MOST_CANDIDATES).find(|held| held.tid == tid)
    }

    pub fn events(&mut self) -> impl Iterator<Item = &mut Event> {
        self.held.iter_mut().map(|held| &mut held.event)
    }

    /// All the raw stacks that it refers to.
    pub fn stacks(&mut self) -> impl Iterator<Item = &mut RawStackId> {
        let held = self.held.iter_mut().flat_map(|held| [&mut held.kernel, &mut held.user]);
        held.chain(self.user_halves.values_mut().map(|half| &mut half.1))
    }

    pub fn oldest(&self) -> Option<&Held> {
        self.held.front()
    }

    /// The oldest event, if nothing more can come for it by `now`.
    #[inline]
    pub fn ready(&self, now: Nanos) -> Option<&Held> {
        let is_ready =
            |held: &&Held| held.event.time + STACK_PATIENCE < now && !held.awaits_user_half;
        self.held.front().filter(is_ready)
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.held.len() > MOST_EVENTS || self.bytes.len() > MOST_BYTES
    }

    /// Takes the oldest event, and moves its bytes into `out`.
    #[inline]
    pub fn pop(&mut self, out: &mut Collector) -> Option<Held> {
        let mut held = self.held.pop_front()?;
        self.released += 1;
        if held.awaits_user_half
            && let Some(waiting) = held.tid.and_then(|tid| self.in_kernel.get_mut(&tid))
        {
            waiting.pop_front_if(|number| *number < self.released);
        }
        held.event.payload = self.move_bytes(held.event.payload.len as usize, out);
        held.event.attributes = self.move_bytes(held.event.attributes.len as usize, out);
        Some(held)
    }

    #[inline]
    fn move_bytes(&mut self, len: usize, out: &mut Collector) -> ByteRange {
        if len == 0 {
            return ByteRange::default();
        }
        let (front, back) = self.bytes.as_slices();
        let in_front = len.min(front.len());
        let span = out.tagged(|out| {
            out.0.extend_from_slice(&front[..in_front]);
            out.0.extend_from_slice(&back[..len - in_front]);
        });
        self.bytes.drain(..len);
        span
    }
}
