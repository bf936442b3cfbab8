//! Which input each present is the first to reflect: the latest that its process has fetched.

use rustc_hash::FxHashMap;
use stackloom_model::Nanos;

const MOUSE: u64 = 0;

#[derive(Default)]
pub struct Input {
    /// When a device was last read, and whether that was the mouse.
    last_read: Option<(Nanos, bool)>,
    /// By window: when its latest click was read.
    clicks: FxHashMap<u64, Latest>,
    /// By pid.
    fetched: FxHashMap<u32, Fetched>,
}

#[derive(Default)]
struct Fetched {
    any: Latest,
    click: Latest,
}

/// A time that is handed on once.
#[derive(Default)]
struct Latest {
    time: Option<Nanos>,
    is_taken: bool,
}

impl Latest {
    fn offer(&mut self, time: Option<Nanos>) {
        if time > self.time {
            *self = Self { time, is_taken: false };
        }
    }

    fn take(&mut self) -> Option<Nanos> {
        self.time.filter(|_| !std::mem::replace(&mut self.is_taken, true))
    }
}

impl Input {
    pub fn device_read(&mut self, device: Option<u64>, time: Nanos) {
        self.last_read = Some((time, device == Some(MOUSE)));
    }

    /// Windows updates a window's input transform when it is clicked, and PresentMon goes by that.
    pub fn clicked(&mut self, window: u64) {
        self.clicks.entry(window).or_default().offer(self.last_read.map(|(time, _)| time));
    }

    pub fn fetch(&mut self, pid: u32, window: Option<u64>) {
        let Some((time, is_mouse)) = self.last_read else { return };
        let fetched = self.fetched.entry(pid).or_default();
        fetched.any.offer(Some(time));
        let click = window.filter(|_| is_mouse).and_then(|window| self.clicks.get_mut(&window));
        fetched.click.offer(click.and_then(Latest::take));
    }

    /// When the input and the click were read that no present of the process has reflected yet.
    pub fn take(&mut self, pid: u32) -> [Option<Nanos>; 2] {
        self.fetched.get_mut(&pid).map_or([None; 2], |it| [it.any.take(), it.click.take()])
    }
}
