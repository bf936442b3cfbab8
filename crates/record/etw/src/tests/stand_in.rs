//! Stands in for ETW: keeps its rules, notes each call, and delivers records as the clock passes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Result};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard};

use stackloom_etl::{Clock, Descriptor, Record};
use stackloom_model::Nanos;
use uuid::Uuid;

use crate::backlog::Backlog;
use crate::{Control, Enable, Etw, Handle, Properties, Statistics};

pub const USUAL_INTERVAL: u32 = 156_250;
pub const DEAD_PID: u32 = 4_000_000_000;

pub struct StandIn(Mutex<State>);

#[derive(Default)]
pub struct State {
    pub now: Nanos,
    pub calls: Vec<String>,
    /// The next call that starts so fails.
    pub failing: Option<(String, ErrorKind)>,
    /// Every call claims success, and no event is written.
    pub is_hollow: bool,
    pub sessions: Vec<String>,
    pub interval: u32,
    pub consumers: u32,
    pub statistics: Statistics,
    /// Each is delivered at the first flush after its time.
    pub records: Backlog,
    enabled: Vec<Uuid>,
    feed: Option<SyncSender<Backlog>>,
    inlet: Option<Receiver<Backlog>>,
}

impl StandIn {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { interval: USUAL_INTERVAL, ..State::default() })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn assert_clean(&self) {
        let state = self.state();
        let left = (state.sessions.len(), state.consumers, state.interval);
        assert_eq!(left, (0, 0, USUAL_INTERVAL), "after {:?}", state.calls);
    }

    fn call(&self, call: String) -> Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        let failure = state.failing.take_if(|failing| call.starts_with(&failing.0));
        state.calls.push(call);
        failure.map_or(Ok(state), |failure| Err(failure.1.into()))
    }
}

impl Etw for StandIn {
    fn now(&self) -> Nanos {
        self.state().now
    }

    fn session_names(&self) -> Vec<String> {
        self.state().sessions.clone()
    }

    fn is_running(&self, pid: u32) -> bool {
        pid != DEAD_PID
    }

    fn start(&self, name: &str, _: &Properties) -> Result<Handle> {
        let started = self.call("start".into()).map(|mut state| state.sessions.push(name.into()));
        if started.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) {
            self.state().sessions.push(name.into());
        }
        started.map(|()| 1)
    }

    fn control(&self, name: &str, control: Control) -> Result<Statistics> {
        let mut state = self.call(format!("{control:?}").to_lowercase())?;
        let index = state.sessions.iter().position(|own| own == name).ok_or(ErrorKind::NotFound)?;
        let (feed, until) = match control {
            Control::Flush => (state.feed.clone(), state.now),
            Control::Stop => {
                state.sessions.remove(index);
                (state.feed.take(), Nanos::MAX)
            }
        };
        let mut buffers: BTreeMap<u16, Backlog> = BTreeMap::new();
        if feed.is_some() {
            state
                .records
                .drain(until, |record| buffers.entry(record.cpu).or_default().push(record));
        }
        let statistics = state.statistics;
        drop(state);
        // Once the empty one is taken, the consumer is done with the others.
        for buffer in buffers.into_values().chain([Backlog::default()]) {
            let _ = feed.as_ref().map(|feed| feed.send(buffer));
        }
        Ok(statistics)
    }

    fn swap_sample_interval(&self, interval: u32) -> Result<u32> {
        Ok(std::mem::replace(&mut self.call(format!("interval {interval}"))?.interval, interval))
    }

    fn set_kernel_stacks(&self, _: Handle, events: &[(Uuid, u8)]) -> Result<()> {
        self.call(format!("stacks {}", events.len())).map(drop)
    }

    fn set_kernel_flags(&self, _: Handle, groups: [u32; 8]) -> Result<()> {
        self.call(format!("flags {:#x}", groups[0])).map(drop)
    }

    fn enable(&self, _: Handle, provider: &Enable, code: u32) -> Result<()> {
        let verb = ["disable", "enable", "state"][code as usize];
        let mut state = self.call(format!("{verb} {} {:#x}", provider.name, provider.keywords))?;
        state.enabled.push(provider.guid);
        Ok(())
    }

    fn open(&self, _: &str) -> Result<Handle> {
        let (mut state, (feed, inlet)) = (self.call("open".into())?, sync_channel(0));
        (state.feed, state.inlet) = (Some(feed), Some(inlet));
        state.consumers += 1;
        Ok(2)
    }

    fn process(&self, _: Handle, take: &mut dyn FnMut(&Record)) -> Result<()> {
        let inlet = self.state().inlet.take().ok_or(ErrorKind::InvalidInput)?;
        if self.state().is_hollow {
            return Ok(());
        }
        inlet.iter().for_each(|mut buffer| buffer.drain(Nanos::MAX, &mut *take));
        Ok(())
    }

    fn close(&self, _: Handle) {
        let mut state = self.call("close".into()).unwrap();
        (state.feed, state.consumers) = (None, state.consumers - 1);
    }

    fn write_event(&self, provider: Uuid) -> Result<()> {
        let mut state = self.call("write".into())?;
        if state.enabled.contains(&provider) {
            let descriptor = Descriptor { provider, id: Some(1), ..Descriptor::default() };
            state.records.push(&Record::bare(&Clock::new(0, 0, 1), 0, descriptor, &[]));
        }
        Ok(())
    }

    fn open_file(&self, nt_path: &str) -> Result<File> {
        drop(self.call(format!("file {nt_path}"))?);
        Err(ErrorKind::NotFound.into())
    }
}
