//! The live terminal view: a thread reads the source, while this one draws and takes keys.

mod activity;
mod screen;
mod view;

use std::io::{IsTerminal, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use ratatui::DefaultTerminal;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::{self, Event, KeyEventKind};
use ratatui::layout::Rect;
use stackloom_analysis::Filter;
use stackloom_model::{Batch, Progress, Source};

use activity::Activity;
pub use view::Exit;
use view::View;

const REFRESH: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(50);

pub struct Top {
    activity: Arc<Mutex<Activity>>,
    reading: JoinHandle<Result<()>>,
    view: View,
    is_live: bool,
}

impl Top {
    /// A source that is not live is shown as a whole.
    pub fn new(mut source: Box<dyn Source>, filter: Filter, is_live: bool) -> Self {
        let activity = Arc::new(Mutex::new(Activity::new(source.header(), filter)));
        let shared = Arc::downgrade(&activity);
        let reading = std::thread::spawn(move || {
            let mut batch = Batch::default();
            loop {
                let read = source.read(&mut batch);
                let Some(shared) = shared.upgrade() else { return Ok(()) };
                let mut activity = locked(&shared);
                activity.has_ended = !matches!(read, Ok(Progress::More(_)));
                read?;
                activity.take(&batch);
                if activity.has_ended {
                    return Ok(());
                }
            }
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
            self.reading.join().unwrap_or(Ok(()))?;
        }
        Ok(exit)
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
                self.view.refresh(&locked(&self.activity));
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
                self.view.refresh(&locked(&self.activity));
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

fn locked(activity: &Mutex<Activity>) -> MutexGuard<'_, Activity> {
    activity.lock().unwrap_or_else(PoisonError::into_inner)
}
