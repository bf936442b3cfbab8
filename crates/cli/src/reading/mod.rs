//! The loop that reads a SOURCE, with its progress bar and its warnings.

mod flags;

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
pub use flags::{ReadFlags, SourceArgs};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use stackloom_analysis::{Analysis, Filter, Scope, text};
use stackloom_model::{Batch, Progress, Reader, Trace};

use crate::printing::say;

/// Quicker work than this shows no progress bar.
const PATIENCE: Duration = Duration::from_millis(400);
const PROGRESS_STEPS: u64 = 1000;

/// An opened source, about to be read.
pub struct Reading {
    pub reader: Reader,
    pub filter: Filter,
    pub live: bool,
    /// Turn this off if the terminal gets other output during the reading.
    pub show_progress: bool,
}

impl Reading {
    /// Gives `consume` each batch, until it breaks, the source ends, or Ctrl-C ends a live one.
    /// Then tells the user what the trace lacks.
    pub fn run(
        mut self,
        mut consume: impl FnMut(&Trace, &mut Batch, &Scope) -> Result<ControlFlow<()>>,
    ) -> Result<(Trace, Scope)> {
        let mut scope = Scope::new(self.filter, self.reader.trace());
        if self.live {
            catch_interrupt();
        }
        let (began, mut bar) = (Instant::now(), None);
        while let Some((trace, batch)) = self.reader.next_batch()? {
            scope.advance(trace, batch);
            let is_over = self.live && trace.end > scope.bounds().1;
            if consume(trace, batch, &scope)?.is_break()
                || is_over
                || INTERRUPTED.load(Ordering::Relaxed)
            {
                break;
            }
            if let Progress::More(share) = self.reader.progress()
                && self.show_progress
                && began.elapsed() > PATIENCE
            {
                let bar = bar.get_or_insert_with(|| progress_bar(self.live, share.is_some()));
                bar.set_position((share.unwrap_or(0.0) * PROGRESS_STEPS as f32) as u64);
            }
        }
        drop(bar);
        let progress = self.reader.progress();
        let trace = self.reader.into_trace();
        text::warnings(&trace, progress == Progress::End { complete: false }).iter().for_each(say);
        if matches!(progress, Progress::End { .. }) {
            explain_misses(scope.filter(), &trace);
        }
        scope.check(&trace)?;
        Ok((trace, scope))
    }

    pub fn analyse<A: Analysis>(self, mut analysis: A) -> Result<(A::Output, Trace)> {
        let (trace, scope) = self.run(|trace, batch, scope| {
            analysis.feed(trace, batch, scope);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok((analysis.finish(&trace, &scope), trace))
    }
}

/// It draws itself only on a terminal.
fn progress_bar(live: bool, knows_share: bool) -> ProgressBar {
    let template = match (live, knows_share) {
        (true, _) => "{spinner} following the session for {elapsed}; Ctrl-C ends the reading",
        (false, true) => "reading {bar:40} {percent}%",
        (false, false) => "{spinner} reading for {elapsed}",
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    ProgressBar::new(PROGRESS_STEPS).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Says why a filter selected nothing of a trace that has been read to its end.
fn explain_misses(filter: &Filter, trace: &Trace) {
    let threads = &trace.tables.threads;
    for pid in filter.pids.iter().filter(|&&pid| threads.iter().all(|row| row.pid != pid)) {
        say(format!("the trace has no process {pid}; `stackloom info` lists its processes"));
    }
    for tid in filter.tids.iter().filter(|&&tid| threads.iter().all(|row| row.tid != tid)) {
        say(format!("the trace has no thread {tid}; `report --by thread` lists the busy ones"));
    }
    if filter.from.is_some_and(|from| from > trace.duration()) {
        say("--from is past the trace's end; it counts seconds from the trace's start");
    }
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// The first Ctrl-C sets [`INTERRUPTED`], and the second ends the command.
fn catch_interrupt() {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
        // SAFETY: `signal` may be called in a handler, and the default action needs nothing.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
    }
    // SAFETY: the handler does only what is async-signal-safe.
    unsafe { libc::signal(libc::SIGINT, note as *const () as libc::sighandler_t) };
}
