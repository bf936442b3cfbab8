//! Keeps the catalog of an endless session to what is still there.

use rustc_hash::FxHashMap;
use stackloom_model::Nanos;

use super::{Catalog, RawStackId, RawStacks};
use crate::kernel::StackBody;
use crate::providers::Edge;

impl Catalog {
    /// How many entries it has of the kinds that a session adds without end.
    pub fn rows(&self) -> usize {
        let of_processes = self.processes.len() + self.births.len() + self.deaths.len();
        let of_code = self.images.entries.len() + self.code.entries.len();
        let of_files = self.file_names.len() + self.file_ends.len() + self.texts.len();
        let others = self.manifest_processes.len() + self.python_functions.len();
        of_processes
            + of_code
            + of_files
            + others
            + self.threads.len()
            + self.raw_stacks.stacks.len()
    }

    /// Forgets whatever no answer for `time` or later needs.
    pub(crate) fn forget_before(&mut self, time: Nanos) {
        // By pid: all that is older than this is of an earlier process.
        let pids = self.births.iter().chain(self.deaths.iter()).map(|(pid, ())| pid);
        let present: FxHashMap<_, _> =
            pids.map(|pid| (pid, self.present_since(pid, time))).collect();
        let is_gone = |pid, at| present.get(&pid).is_some_and(|&since| at < since);

        for names in [&mut self.processes, &mut self.manifest_processes, &mut self.programs] {
            names.forget_before(time, |pid, at, _| is_gone(pid, at));
        }
        self.births.forget_before(time, |pid, at, ()| is_gone(pid, at));
        self.deaths.forget_before(time, |_, _, ()| true);
        self.threads.forget_before(time, |_, at, it| it.edge == Edge::End || is_gone(it.pid, at));
        let is_unmapped = |pid, at, edge| edge == Edge::End || is_gone(pid, at);
        self.images.entries.forget_before(time, |key, at, it| is_unmapped(key.0, at, it.edge));
        self.code.entries.forget_before(time, |key, at, it| is_unmapped(key.0, at, it.edge));
        self.python_functions.forget_before(time, |key, at, _| is_gone(key.0, at));
        let is_closed = |key, at| self.file_ends.latest(key, time).is_some_and(|end| end.0 == at);
        self.file_names.forget_before(time, |key, at, _| is_closed(key, at));
        self.file_ends.forget_before(time, |_, _, ()| true);
        self.stack_keys.forget_before(time, |_, _, _| true);
        self.texts.retain(|_, text| std::sync::Arc::strong_count(text) > 1);
        self.edition += 1;
    }

    /// When the process that has `pid` at `time` began. Never, if it has ended.
    fn present_since(&self, pid: u32, time: Nanos) -> Nanos {
        let [birth, death] = [&self.births, &self.deaths].map(|of| Some(of.latest(pid, time)?.0));
        if death > birth { Nanos::MAX } else { self.life(pid, time).start }
    }

    /// Forgets all raw stacks but its own and those of `held`, which get new ids.
    pub(crate) fn keep_stacks<'a>(&'a mut self, held: impl Iterator<Item = &'a mut RawStackId>) {
        let old = std::mem::take(&mut self.raw_stacks);
        let late = self.late_stacks.values_mut().filter_map(|(_, body)| match body {
            StackBody::Frames(stack) => Some(stack),
            StackBody::Key(_) => None,
        });
        for stack in held.chain(late).chain(self.stack_keys.values_mut()) {
            *stack = self.raw_stacks.copy(old.get(*stack));
        }
    }
}

impl RawStacks {
    fn copy(&mut self, addresses: &[u64]) -> RawStackId {
        addresses.clone_into(&mut self.scratch);
        self.intern()
    }
}
