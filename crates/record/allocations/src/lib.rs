//! The capture of `--heap`: it turns what the sampler in each process sends into events.
//!
//! The sampler sends raw stacks, which go through the same resolver as those of the other captures.
//! All that it sends is untrusted.
#![cfg(target_os = "linux")]

mod code_maps;
mod process;
mod stacks;

use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use anyhow::Result;
use code_maps::CodeMaps;
use process::{Process, Shared};
use rustc_hash::FxHashMap;
use stackloom_model::{Capture, Collector, HEAP_PROVIDER, Loss, Nanos};
use stackloom_provider::heap::Message;
use stackloom_provider::{HeapNews, Options, Recorder};
use stackloom_resolve::linux::Files;

/// Each reads about 128 KB of the rings. Beyond that, the other captures have their turn.
const MOST_ROUNDS: usize = 32;

pub struct HeapCapture {
    recorder: Recorder,
    files: Files,
    found: Receiver<(u64, CodeMaps)>,
    /// By the number of their sampler.
    processes: FxHashMap<u64, Process>,
    shared: Shared,
    is_launched: bool,
    is_enabled: bool,
    has_been_enabled: bool,
    has_met_any: bool,
    has_advised: bool,
}

impl HeapCapture {
    /// `options` say whose allocations are recorded, and ask for no other events.
    pub fn start(options: Options) -> Result<Self> {
        let (files, (announce, found)) = (Files::default(), channel());
        let own_files = files.clone();
        let on_sampler = move |sampler, pid| {
            let _ = announce.send((sampler, CodeMaps::read(pid, &own_files)));
        };
        let is_launched = options.token.is_some();
        Ok(Self {
            recorder: Recorder::start_for_heap(options, Box::new(on_sampler))?,
            shared: Shared::new(files.clone()),
            files,
            found,
            processes: FxHashMap::default(),
            is_launched,
            is_enabled: true,
            has_been_enabled: false,
            has_met_any: false,
            has_advised: false,
        })
    }

    fn take_news(&mut self, out: &mut Collector) {
        let news = self.recorder.take_heap_news();
        for (sampler, maps) in self.found.try_iter() {
            self.processes.insert(sampler, Process::new(maps));
            self.has_met_any = true;
        }
        self.has_been_enabled |= self.is_enabled;
        if self.has_met_any && self.has_been_enabled {
            // A trace with this type and no sample has an empty heap, and not an unknown one.
            self.shared.types(out);
        }
        self.processes.values_mut().for_each(|process| process.maps.may_have_changed());
        for HeapNews { sampler, time, thread, message } in news {
            let Some(message) = message else {
                if let Some(process) = self.processes.remove(&sampler) {
                    process.end(time, thread, &mut self.shared, out);
                }
                continue;
            };
            self.replace_earlier_program(sampler, time, thread, out);
            let Some(process) = self.processes.get_mut(&sampler) else { continue };
            let handled = Message::decode(&message).and_then(|message| {
                process.handle(message, time, thread, &self.files, &mut self.shared, out)
            });
            if handled.is_none() {
                out.lose(Loss::Undecodable, 1, time, time);
            }
        }
    }

    /// A sampler's first message shows that its process has left the program that it ran before.
    fn replace_earlier_program(
        &mut self,
        sampler: u64,
        time: Nanos,
        thread: stackloom_model::ThreadId,
        out: &mut Collector,
    ) {
        let new = self.processes.get(&sampler).filter(|process| !process.has_spoken());
        let Some(pid) = new.map(Process::pid) else { return };
        let earlier =
            self.processes.extract_if(|&other, process| other < sampler && process.pid() == pid);
        for (_, mut process) in earlier {
            process.free_all(time, thread, &mut self.shared, out);
        }
        self.shared.stacks.forget(pid);
    }

    fn advise(&mut self, out: &mut Collector) {
        if self.has_met_any || !self.has_been_enabled || self.has_advised {
            return;
        }
        self.has_advised = true;
        out.note(match self.is_launched {
            true => {
                "No allocations were sampled, because the command did not load the heap sampler. \
                 That needs a dynamically linked program that uses glibc and is not set-uid."
            }
            false => {
                "No allocations are sampled, because the target was not started with the heap \
                 sampler: start it with `stackloom preload -- COMMAND`. The kernel capture still \
                 samples its page faults, for --weight touched and --weight copied."
            }
        });
    }
}

impl Capture for HeapCapture {
    /// Never waits.
    fn poll(&mut self, out: &mut Collector, _: Duration) -> Result<Nanos> {
        let mut horizon = 0;
        for _ in 0..MOST_ROUNDS {
            horizon = self.recorder.poll_until(out, Nanos::MAX);
            self.take_news(out);
            if !self.recorder.backlog() {
                break;
            }
        }
        if !self.is_launched {
            self.advise(out);
        }
        Ok(horizon)
    }

    fn set_enabled(&mut self, provider: &str, enabled: bool) -> Result<bool> {
        let is_own = provider.eq_ignore_ascii_case(HEAP_PROVIDER);
        if is_own {
            self.is_enabled = enabled;
            self.recorder.set_heap_enabled(enabled);
        }
        Ok(is_own)
    }

    fn buffer_use(&self) -> (u64, u64) {
        if self.is_enabled { self.recorder.buffer_use() } else { (0, 0) }
    }

    fn finish(&mut self, out: &mut Collector) -> Result<()> {
        self.shared.is_finishing = true;
        self.recorder.finish(out)?;
        self.take_news(out);
        self.advise(out);
        Ok(())
    }
}
