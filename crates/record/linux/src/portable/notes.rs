//! What the user is told of samples that are not as they were asked for.

use rustc_hash::FxHashSet;
use stackloom_model::Nanos;
use stackloom_sampler::clock::SECOND;
use stackloom_sampler::{Fact, Outbox, SamplingThread};

use crate::procfs::{self, Status};

const MAX_NOTES: usize = 32;

#[derive(Default)]
pub struct Notes {
    told: FxHashSet<String>,
    /// How many samples there were, and how much CPU time they stand for.
    pub samples: u64,
    pub sampled: Nanos,
    /// Whether ptrace has ever worked.
    pub has_attached: bool,
}

impl Notes {
    pub fn tell(&mut self, note: String, out: &mut Outbox) {
        if self.told.len() < MAX_NOTES && self.told.insert(note.clone()) {
            out.push(0, 0, Fact::Note(note));
        }
    }

    pub fn unreadable(&mut self, name: &str, out: &mut Outbox) {
        let note = format!(
            "`{name}` has samples without stacks, because this user may not read its memory, as \
             with a setuid program or another user's; record it with --sudo."
        );
        self.tell(note, out);
    }

    pub fn refusal(&mut self, name: &str, tid: u32, out: &mut Outbox) {
        let Some(status) = Status::read(tid).ok().filter(|it| it.has_memory) else { return };
        let tracer = status.tracer;
        let cause = match procfs::name(tracer, tracer) {
            Some(tracer) if tracer == SamplingThread::NAME => {
                "another stackloom recording samples it too".into()
            }
            Some(debugger) => format!("a debugger (`{debugger}`, pid {tracer}) is attached to it"),
            // A tracer has just let go.
            None if self.has_attached || tracer != 0 => return,
            None => "ptrace is not allowed here".into(),
        };
        let note = format!(
            "`{name}` cannot always be stopped, because {cause}. Such CPU samples have Python \
             frames alone, read as it runs; the kernel capture has no such limit."
        );
        self.tell(note, out);
    }

    pub fn lost_privileges(&mut self, pid: u32, out: &mut Outbox) {
        let name = procfs::name(pid, pid).unwrap_or_default();
        let note = format!(
            "`{name}` started just as it was being sampled, and if it is a setuid program it may \
             run without its privileges; run it again, or record with --sudo."
        );
        self.tell(note, out);
    }

    pub fn hidden_calls(&mut self, out: &mut Outbox) {
        let note = "This kernel does not show which system call a thread waits in, as gVisor does \
                    not. So waits have Python frames alone, and no reason.";
        self.tell(note.into(), out);
    }

    pub fn rate(&mut self, out: &mut Outbox) {
        let periods = self.sampled / out.period;
        if periods >= 100 && self.samples * 10 < periods * 9 {
            let rate = |samples| samples * SECOND / self.sampled;
            let note = format!(
                "The machine was too busy to sample at {} Hz, so the rate was {} Hz; each sample \
                 is weighted by the time that it stands for.",
                rate(periods),
                rate(self.samples),
            );
            self.tell(note, out);
        }
    }
}
