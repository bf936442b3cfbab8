//! Joins stack records to the events that they belong to, and names the result.

use stackloom_model::{Collector, Kind, Loss, Nanos, StackId};

use super::naming::AddressSpace;
use super::queue::Held;
use super::{Decoder, threads};
use crate::Record;
use crate::catalog::RawStackId;
use crate::kernel::{STACK_PATIENCE, StackBody, StackRecord};

/// Windows stops walking a stack here.
const DEEPEST_WALK: usize = 192;

impl Decoder {
    pub(super) fn take_stack(
        &mut self,
        record: &Record,
        time: Nanos,
        out: &mut Collector,
    ) -> Option<()> {
        let stack = StackRecord::of(record)?;
        if self.needs.stacks && time <= stack.owner_time + STACK_PATIENCE {
            let body = self.catalog.keep(stack.body);
            self.join(stack.owner_time, (stack.pid, stack.tid), body, time, out);
        }
        Some(())
    }

    pub(super) fn take_dotnet_stack(&mut self, record: &Record) -> Option<()> {
        let mut frames = record.cursor();
        let count = frames.skip(4)?.u32()? as usize;
        frames.rest = frames.rest.get(..count.saturating_mul(frames.pointer_size))?;
        let is_bare = |held: &&mut Held| held.event.kind == Kind::Generic && held.user.is_empty();
        if let Some(held) = self.queue.latest_of(record.tid).filter(is_bare) {
            held.user = self.catalog.raw_stacks.read(frames);
        }
        Some(())
    }

    #[inline]
    pub(super) fn join_late_stacks(&mut self, now: Nanos, out: &mut Collector) {
        while let Some(late) = self.catalog.late_stacks.first_entry()
            && late.key().0 + STACK_PATIENCE < now
        {
            let ((owner_time, time, tid), (pid, body)) = late.remove_entry();
            self.join(owner_time, (pid, tid), body, time, out);
        }
    }

    /// `time` is the stack record's own.
    fn join(
        &mut self,
        owner_time: Nanos,
        (pid, tid): (u32, u32),
        body: StackBody<RawStackId>,
        time: Nanos,
        out: &mut Collector,
    ) {
        let stack = match body {
            StackBody::Frames(stack) => Some(stack),
            StackBody::Key(key) => self.defined(key, time),
        };
        let Some(stack) = stack else {
            out.lose(Loss::MissingStack, 1, owner_time, owner_time);
            // Whichever half this was, the next user half is another stack's.
            return self.queue.leave_kernel(tid, time, RawStackId::default());
        };
        let Some(held) = self.queue.join((owner_time, time), (pid, tid), stack, &mut self.catalog)
        else {
            return;
        };
        // The stack record knows the thread even where the trace does not describe it.
        let thread = held.event.thread;
        if thread.is_none() || out.names[thread].pid == threads::UNKNOWN_PID {
            held.tid = Some(tid);
            held.event.thread =
                self.threads.of(Some(pid), Some(tid), owner_time, &self.catalog, &mut out.names);
            if let Kind::Switch { to, .. } = &mut held.event.kind {
                *to = held.event.thread;
            }
        }
    }

    /// A key means the stack of its next definition: that is written when the key is evicted.
    fn defined(&mut self, key: u64, time: Nanos) -> Option<RawStackId> {
        if let Some((_, stack)) = self.keys.get(&key).filter(|known| known.0.contains(&time)) {
            return Some(*stack);
        }
        let (until, &stack) = self.catalog.stack_keys.after(key, time.saturating_sub(1)).next()?;
        self.keys.insert(key, (time..=until, stack));
        Some(stack)
    }

    #[inline]
    pub(super) fn stack(&mut self, held: &Held, out: &mut Collector) -> StackId {
        let &Held { kernel, user, address, .. } = held;
        if kernel.is_empty() && user.is_empty() && address == 0 {
            return StackId::NONE;
        }
        let (catalog, time) = (&self.catalog, held.event.time);
        let space = AddressSpace {
            catalog,
            pid: held.pid.unwrap_or(out.names[held.event.thread].pid),
            time,
        };
        let [inner, outer] = [kernel, user].map(|half| catalog.raw_stacks.get(half));
        let mut stack = StackId::NONE;
        if inner.len().max(outer.len()) >= DEEPEST_WALK || inner.len() + outer.len() == DEEPEST_WALK
        {
            out.lose(Loss::CutStack, 1, time, time);
            let cut = out.names.cut_frame();
            stack = out.names.stack([cut]);
        }
        for half in [user, kernel] {
            stack = self.namer.extend(stack, half, space, &mut out.names);
        }
        // A sample's own address stands in for the half that it lies in.
        let has_leaf = inner
            .first()
            .or(outer.first())
            .is_some_and(|&leaf| catalog.is_kernel(leaf) || !catalog.is_kernel(address));
        if address != 0 && !has_leaf {
            stack = self.namer.call(stack, address, false, space, &mut out.names).1;
        }
        stack
    }
}
