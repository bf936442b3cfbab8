//! A running ETW session. It outlives its process unless it is stopped, so dropping it stops it.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use stackloom_etl::Record;

use crate::constants::*;
use crate::{Control, Enable, Etw, Handle, SessionPlan, Statistics, kernel};

/// A session is named `stackloom-PID-NUMBER`, so that one whose recorder was killed can be told.
const PREFIX: &str = "stackloom-";

pub struct Session {
    etw: Arc<dyn Etw>,
    name: String,
    handle: Handle,
    plan: SessionPlan,
    /// Keywords and providers.
    turned_off: Vec<String>,
    /// The machine's sampling interval before this session changed it.
    former_interval: Option<u32>,
    is_running: bool,
}

impl Session {
    /// Starts a session that has only processes, threads and images until [`Self::enable`], so
    /// that a consumer can be there before the flood.
    pub fn start(etw: Arc<dyn Etw>, plan: SessionPlan) -> Result<Self> {
        static NUMBER: AtomicU32 = AtomicU32::new(1);
        if let Some(needed) = plan.left_out.iter().find(|left_out| left_out.strict) {
            bail!(
                "the {} {} cannot start: {}\nThe profile marks it Strict; remove that to record without it.",
                needed.kind,
                needed.name,
                needed.reason
            );
        }
        stop_abandoned(&*etw);
        let name = format!("{PREFIX}{}-{}", std::process::id(), NUMBER.fetch_add(1, Relaxed));
        let started = etw.start(&name, &plan.properties).or_else(|error| match error.kind() {
            // It is left from a dead recorder that had this pid.
            ErrorKind::AlreadyExists => {
                etw.control(&name, Control::Stop)?;
                etw.start(&name, &plan.properties)
            }
            _ => Err(error),
        });
        let handle = started.map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => anyhow!("ETW needs administrator rights"),
            ErrorKind::QuotaExceeded => anyhow!(
                "Windows has no room for another ETW session ({error})\n\
                 `logman query -ets` lists those that run."
            ),
            _ => anyhow!("the ETW session cannot start: {error}"),
        })?;
        let turned_off = Vec::new();
        Ok(Self { etw, name, handle, plan, turned_off, former_interval: None, is_running: true })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Turns on all that the plan has. After a failure the session is stopped.
    pub fn enable(&mut self) -> Result<()> {
        self.enable_each().inspect_err(|_| drop(self.release()))
    }

    fn enable_each(&mut self) -> Result<()> {
        if let Some(interval) = self.plan.sample_interval {
            let former = self.etw.swap_sample_interval(interval);
            self.former_interval = Some(former.context("cannot set ETW's sampling interval")?);
        }
        if !self.plan.stacks.is_empty() {
            let stacks = self.etw.set_kernel_stacks(self.handle, &self.plan.stacks);
            stacks.context("cannot turn on ETW's kernel stacks")?;
        }
        self.set_kernel_flags()?;
        for provider in &self.plan.providers {
            if !provider.state_only {
                self.tell(provider, EVENT_CONTROL_CODE_ENABLE_PROVIDER)?;
            }
            self.capture_state(provider, provider.state_on_start)?;
        }
        Ok(())
    }

    /// Turns a keyword or provider of the plan on or off. False if the plan has no such.
    pub fn set_enabled(&mut self, name: &str, enabled: bool) -> Result<bool> {
        if !self.plan.names().any(|known| known == name) {
            return Ok(false);
        }
        let before = self.turned_off.clone();
        self.turned_off.retain(|off| off != name);
        self.turned_off.extend((!enabled).then(|| name.into()));
        let result = match self.plan.providers.iter().find(|provider| provider.name == name) {
            Some(provider) if enabled => self.tell(provider, EVENT_CONTROL_CODE_ENABLE_PROVIDER),
            Some(provider) => self.tell(provider, EVENT_CONTROL_CODE_DISABLE_PROVIDER),
            None => self.set_kernel_flags(),
        };
        result.map(|()| true).inspect_err(|_| self.turned_off = before)
    }

    /// Has the buffers delivered even if they are not full.
    pub fn flush(&self) -> Result<Statistics> {
        let flushed = self.etw.control(&self.name, Control::Flush);
        flushed.with_context(|| format!("cannot flush the ETW session {}", self.name))
    }

    /// Asks the providers for their closing state, and stops the session.
    pub fn stop(&mut self) -> Result<Statistics> {
        let mut providers =
            self.plan.providers.iter().filter(|provider| !self.turned_off.contains(&provider.name));
        let asked = providers.try_for_each(|one| self.capture_state(one, one.state_on_stop));
        let statistics = self.release()?;
        asked.map(|()| statistics)
    }

    /// Stopping a session also turns its providers off.
    fn release(&mut self) -> Result<Statistics> {
        self.is_running = false;
        let stopped = self.etw.control(&self.name, Control::Stop);
        let restored = self.former_interval.take().map(|was| self.etw.swap_sample_interval(was));
        let name = &self.name;
        let statistics = stopped.with_context(|| format!("cannot stop the ETW session {name}"))?;
        restored.transpose().context("cannot restore ETW's sampling interval")?;
        Ok(statistics)
    }

    /// Whether an `EVENT_TRACE_FLAG_*` is on.
    pub(crate) fn has_flag(&self, flag: u32) -> bool {
        self.kernel_groups()[0] & flag != 0
    }

    pub(crate) fn has_providers(&self) -> bool {
        !self.plan.providers.is_empty()
    }

    fn kernel_groups(&self) -> [u32; 8] {
        let on = self.plan.keywords.iter().filter(|keyword| !self.turned_off.contains(&keyword.0));
        kernel::groups(on.map(|keyword| keyword.1).chain([self.plan.properties.enable_flags]))
    }

    fn set_kernel_flags(&self) -> Result<()> {
        let set = self.etw.set_kernel_flags(self.handle, self.kernel_groups());
        set.context("cannot set ETW's kernel events")
    }

    fn capture_state(&self, provider: &Enable, keywords: Option<u64>) -> Result<()> {
        let Some(keywords) = keywords else { return Ok(()) };
        let codes: &[u32] = match provider.state_only {
            true => &[
                EVENT_CONTROL_CODE_ENABLE_PROVIDER,
                EVENT_CONTROL_CODE_CAPTURE_STATE,
                EVENT_CONTROL_CODE_DISABLE_PROVIDER,
            ],
            false => &[EVENT_CONTROL_CODE_CAPTURE_STATE],
        };
        let provider = Enable { keywords, ..provider.clone() };
        codes.iter().try_for_each(|&code| self.tell(&provider, code))
    }

    fn tell(&self, provider: &Enable, code: u32) -> Result<()> {
        let told = self.etw.enable(self.handle, provider, code);
        told.with_context(|| format!("ETW refused the provider {}", provider.name))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.is_running {
            // The next recording stops a session that is left.
            let _ = self.release();
        }
    }
}

/// Windows allows only eight system loggers, so those of killed recorders must not pile up.
fn stop_abandoned(etw: &dyn Etw) {
    let owner = |name: &str| {
        let (pid, number) = name.strip_prefix(PREFIX)?.split_once('-')?;
        number.parse::<u32>().and(pid.parse()).ok()
    };
    for name in etw.session_names() {
        if owner(&name).is_some_and(|pid| !etw.is_running(pid)) {
            // Another recorder may have been quicker.
            let _ = etw.control(&name, Control::Stop);
        }
    }
}

/// The thread that takes a real-time session's records. Dropping it ends the thread.
pub(crate) struct Consumer {
    etw: Arc<dyn Etw>,
    handle: Handle,
    ended: Receiver<std::io::Result<()>>,
}

impl Consumer {
    pub fn start(
        session: &Session,
        mut take: impl FnMut(&Record) + Send + 'static,
    ) -> Result<Self> {
        let opened = session.etw.open(&session.name);
        let handle = opened.map_err(|error| anyhow!("the ETW session cannot be read: {error}"))?;
        let (end, ended) = channel();
        let (consumer, etw) =
            (Self { etw: session.etw.clone(), handle, ended }, session.etw.clone());
        let thread = std::thread::Builder::new().name("etw".into());
        thread.spawn(move || end.send(etw.process(handle, &mut take)))?;
        Ok(consumer)
    }

    /// Waits for up to `patience`, and says whether the last record has been taken.
    pub fn has_ended(&self, patience: Duration) -> Result<bool> {
        match self.ended.recv_timeout(patience) {
            Ok(Err(error)) => bail!("the ETW session cannot be read: {error}"),
            Err(RecvTimeoutError::Timeout) => Ok(false),
            _ => Ok(true),
        }
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.etw.close(self.handle);
    }
}
