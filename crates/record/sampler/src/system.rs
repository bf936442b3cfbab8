//! What the portable capture asks of an operating system.

use stackloom_cpython::{Inspector, Memory};
use stackloom_model::Nanos;
use stackloom_resolve::Mapped;

use crate::facts::Outbox;
use crate::link::Controls;

/// The recorded threads, as the sampling side sees them.
pub trait Threads {
    /// Reports the processes and threads that have begun after the time `since`.
    fn discover(&mut self, since: Nanos, out: &mut Outbox);

    /// Reports how each thread has spent the time since the last look at it.
    fn look(&mut self, controls: Controls, out: &mut Outbox);

    /// Passes the time until `deadline`, and completes the looks that had to wait for their thread.
    fn wait_until(&mut self, deadline: Nanos, out: &mut Outbox);

    /// The time up to which every thread has been reported.
    fn horizon(&self) -> Nanos;

    /// The time before which another look would cost too much.
    fn rest_until(&mut self) -> Nanos;

    /// One for each process that has an interpreter.
    fn inspectors(&mut self) -> impl Iterator<Item = &mut Inspector>;

    /// Reports what is left, and lets go of the threads.
    fn finish(&mut self, out: &mut Outbox);
}

/// The recorded processes, as the naming side sees them.
pub trait Processes {
    /// The process's memory, for one question.
    fn memory(&mut self, pid: u32) -> Option<impl Memory>;

    /// Opens the file of a mapping, if the sampling side has not.
    fn open(&mut self, mapped: Mapped) -> Mapped {
        mapped
    }

    /// Called at each poll.
    fn keep_up(&mut self) {}
}
