//! Tells the hooks of each new interpreter while that is still starting up.
//!
//! The decoder does so too, and has the last word. But it can be busy with one file's symbols for
//! longer than Python takes to start, and the stacks of that time would lack their Python frames.
//! This thread also keeps the kernel's rings of notices empty meanwhile.

use std::io::Read;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use rustc_hash::FxHashMap;
use stackloom_cpython::Interpreter;
use stackloom_model::Nanos;
use stackloom_resolve::linux::Files;

use super::sideband::{Notice, NoticeReader, Sideband};
use super::targets::Targets;

/// The notices are of the whole machine, so this bounds what its other processes cost us.
const PAUSE: Duration = Duration::from_millis(1);
const LIGHT_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_EXEC: Nanos = 10_000_000_000;

/// Dropping it ends the thread.
pub struct InterpreterWatcher {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Starting {
    /// When its exec began. The hooks learn of the new program only as that ends.
    exec: Nanos,
    python: Option<Interpreter>,
}

impl InterpreterWatcher {
    pub fn start(
        sideband: &Sideband,
        mut targets: Targets,
        files: Files,
        is_light: bool,
    ) -> Result<Self> {
        let mut notices = sideband.reader();
        let (stop, mut stopped) = UnixStream::pair()?;
        stopped.set_nonblocking(true)?;
        let waiter = sideband.waiter();
        waiter.add(stopped.as_fd())?;
        let watch = move || {
            let mut starting = FxHashMap::default();
            while stopped.read(&mut [0]).is_err() {
                look(&mut notices, &mut starting, &mut targets, &files);
                std::thread::sleep(if is_light { LIGHT_PAUSE } else { PAUSE });
                waiter.wait(if starting.is_empty() { u16::MAX } else { 0 });
            }
        };
        let thread = std::thread::Builder::new().name("interpreters".into()).spawn(watch)?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

fn look(
    notices: &mut NoticeReader,
    starting: &mut FxHashMap<u32, Starting>,
    targets: &mut Targets,
    files: &Files,
) {
    let now = crate::now();
    while let Some((time, notice)) = notices.next_until(now) {
        match notice {
            Notice::Exec { pid, .. } => {
                _ = starting.insert(pid, Starting { exec: time, python: None })
            }
            Notice::Map { pid, mapping, .. } if targets.process(pid).is_some() => {
                let process = starting.entry(pid).or_default();
                process.python = process.python.or_else(|| files.open(pid, &mapping).interpreter());
            }
            _ => {}
        }
    }
    starting.retain(|&pid, process| {
        let Some(entry) = targets.process(pid) else { return false };
        if entry.image < process.exec {
            return now < process.exec + LONGEST_EXEC;
        }
        if let Some(python) = &process.python {
            targets.suggest_python(pid, entry.image, python);
        }
        false
    });
}

impl Drop for InterpreterWatcher {
    fn drop(&mut self) {
        if self.stop.shutdown(Shutdown::Both).is_ok() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}
