//! The command as the front end of a query: its progress bar, its warnings and Ctrl-C.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::SIGINT;
use signal_hook::flag;
use stackloom_model::{Progress, Source};
use stackloom_query::Frontend;
pub use stackloom_query::ReadFlags;
use stackloom_session::{OpenOptions, live_name};

use crate::printing::say;

/// Quicker work than this shows no progress bar.
const PROGRESS_DELAY: Duration = Duration::from_millis(400);
const PROGRESS_STEPS: u64 = 1000;

pub struct Terminal {
    /// Turn this off if the terminal gets other output during the reading.
    pub shows_progress: bool,
    /// Whether Ctrl-C ends only the reading of a live source, and not the command.
    pub catches_interrupt: bool,
    is_interrupted: Arc<AtomicBool>,
    is_live: bool,
    began: Instant,
    bar: Option<ProgressBar>,
}

impl Default for Terminal {
    fn default() -> Self {
        let began = Instant::now();
        Self {
            shows_progress: true,
            catches_interrupt: true,
            is_interrupted: Arc::default(),
            is_live: false,
            began,
            bar: None,
        }
    }
}

impl Frontend for Terminal {
    fn open(&mut self, source: &Path, options: &OpenOptions) -> Result<Box<dyn Source>> {
        self.is_live = live_name(source).is_some();
        let source = stackloom_session::open(source, options)?;
        if self.is_live && self.catches_interrupt {
            // The first Ctrl-C ends the reading, and the second the command.
            flag::register_conditional_default(SIGINT, Arc::clone(&self.is_interrupted))?;
            flag::register(SIGINT, Arc::clone(&self.is_interrupted))?;
            self.catches_interrupt = false;
        }
        Ok(source)
    }

    fn progress(&mut self, progress: Progress) -> Result<ControlFlow<()>> {
        if self.is_interrupted.load(Ordering::Relaxed) {
            return Ok(ControlFlow::Break(()));
        }
        if let Progress::More(share) = progress
            && self.shows_progress
            && self.began.elapsed() > PROGRESS_DELAY
        {
            let bar = self.bar.get_or_insert_with(|| progress_bar(self.is_live, share.is_some()));
            bar.set_position((share.unwrap_or(0.0) * PROGRESS_STEPS as f32) as u64);
        }
        Ok(ControlFlow::Continue(()))
    }

    fn ended(&mut self, warnings: Vec<String>) {
        self.bar = None;
        warnings.iter().for_each(say);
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
