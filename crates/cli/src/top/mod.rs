//! The live terminal view: a thread reads the source, while this one draws and takes keys.

mod activity;
mod screen;
mod view;

use std::io::{IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use ratatui::DefaultTerminal;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::{self, Event, KeyEventKind};
use ratatui::layout::Rect;
use stackloom_analysis::Filter;
use stackloom_model::{Progress, Reader, Source};
use stackloom_query::{Frontend, Reading};
use stackloom_session::OpenOptions;

use activity::Activity;
pub use view::Exit;
use view::View;

use crate::printing::say;

const REFRESH: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(50);

pub struct Top {
    activity: Arc<Mutex<Activity>>,
    reading: JoinHandle<Result<Vec<String>>>,
    view: View,
    is_live: bool,
}

impl Top {
    /// A source that is not live is shown as a whole.
    pub fn new(reader: Reader, filter: Filter, is_live: bool) -> Self {
        let activity = Arc::new(Mutex::new(Activity::new(reader.trace(), filter.clone())));
        let shared = Arc::downgrade(&activity);
        let reading = std::thread::spawn(move || {
            let mut warnings = KeptWarnings::default();
            let read = Reading::new(&mut warnings, reader, filter, false).run(|_, batch, _| {
                let Some(activity) = shared.upgrade() else { return Ok(ControlFlow::Break(())) };
                locked(&activity).take(batch);
                Ok(ControlFlow::Continue(()))
            });
            if let Some(activity) = shared.upgrade() {
                locked(&activity).finish();
            }
            read.map(|_| warnings.0)
        });
        Self { activity, reading, view: View::new(is_live), is_live }
    }

    /// `is_over` is told whether the source has ended, and says whether to leave.
    pub fn run(mut self, is_over: impl Fn(bool) -> bool) -> Result<Exit> {
        let exit = if std::io::stdout().is_terminal() {
            let exit = self.interact(&mut ratatui::try_init()?, is_over);
            ratatui::restore();
            exit?
        } else {
            self.print()?
        };
        if locked(&self.activity).has_ended {
            self.reading.join().unwrap_or(Ok(Vec::new()))?.iter().for_each(say);
        }
        Ok(exit)
    }

    fn refresh(&mut self) {
        let mut activity = locked(&self.activity);
        if self.is_live {
            activity.refresh_findings();
        }
        self.view.refresh(&activity);
    }

    fn interact(
        &mut self,
        terminal: &mut DefaultTerminal,
        is_over: impl Fn(bool) -> bool,
    ) -> Result<Exit> {
        let (mut refreshed, mut had_ended, mut is_stale) = (Instant::now(), false, true);
        loop {
            let has_ended = locked(&self.activity).has_ended;
            if is_over(has_ended) {
                return Ok(Exit::Ended);
            }
            if is_stale || !had_ended && (has_ended || refreshed.elapsed() >= REFRESH) {
                self.refresh();
                terminal
                    .draw(|frame| screen::draw(&mut self.view, frame.area(), frame.buffer_mut()))?;
                (refreshed, had_ended) = (Instant::now(), has_ended);
            }
            is_stale = event::poll(TICK)?;
            if is_stale
                && let Event::Key(key) = event::read()?
                && key.kind != KeyEventKind::Release
                && let Some(exit) = self.view.press(key, &mut locked(&self.activity))
            {
                return Ok(exit);
            }
        }
    }

    /// Without a terminal: a page each second, and one at the end.
    fn print(&mut self) -> Result<Exit> {
        let (area, mut printed) = (Rect::new(0, 0, 120, 40), Instant::now());
        loop {
            std::thread::sleep(Duration::from_millis(5));
            let has_ended = locked(&self.activity).has_ended;
            if has_ended || self.is_live && printed.elapsed() >= Duration::from_secs(1) {
                let mut page = Buffer::empty(area);
                self.refresh();
                screen::draw(&mut self.view, area, &mut page);
                // The last row lists the keys.
                let rows =
                    page.content.chunks(area.width.into()).take(usize::from(area.height) - 1);
                let rows = rows.map(|row| row.iter().map(|cell| cell.symbol()).collect::<String>());
                let rows: Vec<_> = rows.map(|row| row.trim_end().to_string()).collect();
                writeln!(std::io::stdout(), "{}\n", rows.join("\n").trim_end())?;
                printed = Instant::now();
            }
            if has_ended {
                return Ok(Exit::Ended);
            }
        }
    }
}

/// Keeps the warnings until the screen has been given back.
#[derive(Default)]
struct KeptWarnings(Vec<String>);

impl Frontend for KeptWarnings {
    fn open(&mut self, source: &Path, options: &OpenOptions) -> Result<Box<dyn Source>> {
        stackloom_session::open(source, options)
    }

    fn progress(&mut self, _: Progress) -> Result<ControlFlow<()>> {
        Ok(ControlFlow::Continue(()))
    }

    fn ended(&mut self, warnings: Vec<String>) {
        self.0 = warnings;
    }
}

fn locked(activity: &Mutex<Activity>) -> MutexGuard<'_, Activity> {
    activity.lock().unwrap_or_else(PoisonError::into_inner)
}
