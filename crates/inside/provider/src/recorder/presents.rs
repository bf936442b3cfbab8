//! Gathers what a process reports of each present into one event, dated when the call began.

use std::collections::VecDeque;

use stackloom_model::{Event, Fate, Kind, Nanos, PerGeneration, Present, ThreadId};

use super::output::{Opcode, Output};
use crate::{Events, PresentNews};

/// How long the whole recording is held back for news of a present. It then goes out without.
const NEWS_TIMEOUT: Nanos = 1_000_000_000;
const MAX_OPEN: usize = 256;

pub struct Begun {
    pub time: Nanos,
    pub swapchain: u64,
    pub number: u32,
    pub present: Present,
    pub tid: u32,
    pub thread: PerGeneration<ThreadId>,
}

pub struct OpenPresents {
    pid: u32,
    process: Box<str>,
    open: VecDeque<Begun>,
}

impl OpenPresents {
    pub fn new(pid: u32, process: &str) -> Self {
        Self { pid, process: process.into(), open: VecDeque::new() }
    }

    pub fn begin(&mut self, begun: Begun, output: &mut Output) {
        let is_complete = begun.number == 0;
        self.open.push_back(begun);
        if is_complete {
            self.close(self.open.len() - 1, output);
        } else if self.open.len() > MAX_OPEN {
            self.close(0, output);
        }
    }

    /// News of a present that began before the recording, or in a gap, is no event.
    pub fn hear(&mut self, which: (u64, u32), news: PresentNews, time: Nanos, output: &mut Output) {
        let is_meant = |begun: &Begun| (begun.swapchain, begun.number) == which;
        let Some(index) = self.open.iter().rposition(is_meant) else { return };
        let Begun { time: began, present, .. } = &mut self.open[index];
        let elapsed = time.saturating_sub(*began) as i64;
        match news {
            PresentNews::Failed => {
                self.open.remove(index);
                return;
            }
            PresentNews::Returned { awaits_display } => {
                present.in_call = Some(elapsed);
                if awaits_display {
                    return;
                }
            }
            // A time outside this span is from another machine's clock.
            PresentNews::Displayed { ago } => match elapsed.checked_sub(ago) {
                Some(after) if (0..2 * NEWS_TIMEOUT as i64).contains(&after) => {
                    (present.fate, present.until_displayed) = (Fate::Displayed, Some(after));
                }
                _ => {}
            },
            PresentNews::Dropped => present.fate = Fate::Dropped,
            PresentNews::Unanswered => {}
        }
        self.close(index, output);
    }

    /// Sends out those that have waited long enough, or all.
    pub fn expire(&mut self, all: bool, output: &mut Output) {
        let began_by = if all { Nanos::MAX } else { output.limit.saturating_sub(NEWS_TIMEOUT) };
        while let Some(index) = self.open.iter().position(|begun| begun.time <= began_by) {
            self.close(index, output);
        }
    }

    pub fn earliest(&self) -> Option<Nanos> {
        self.open.iter().map(|begun| begun.time).min()
    }

    fn close(&mut self, index: usize, output: &mut Output) {
        let Some(begun) = self.open.remove(index) else { return };
        let event_type = output.type_of(Events::PRESENT, Opcode::Info);
        let collector = &mut *output.collector;
        let known = begun.thread.current(&collector.names).or(collector.threads.get(&begun.tid));
        let thread = match known {
            Some(&known) => known,
            None => collector.names.thread(self.pid, begun.tid, &self.process, &self.process),
        };
        let (kind, payload) =
            (Kind::Present { swapchain: begun.swapchain }, collector.present(&begun.present));
        collector.push(Event {
            time: begun.time,
            thread,
            event_type,
            kind,
            payload,
            ..Event::default()
        });
    }
}
