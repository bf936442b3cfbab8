//! When frames reach the screen, as the window system tells it.
//!
//! Both kinds of feedback use the program's own connection, with an event queue apart, and only
//! from within the program's calls on the swap chain, when that connection is sure to be open.

mod wayland;
mod x11;

use stackloom_provider::PresentNews;

use crate::linker::Address;

#[derive(Clone, Copy)]
pub enum Window {
    Xlib { display: Address, id: u32 },
    Xcb { connection: Address, id: u32 },
    Wayland { display: Address, surface: Address },
}

pub enum Feedback {
    X11(x11::Feedback),
    Wayland(wayland::Feedback),
}

/// Is given a present's number, and what has become of it.
pub type Report<'a> = &'a mut dyn FnMut(u32, PresentNews);

impl Feedback {
    pub fn new(window: Window) -> Option<Self> {
        match window {
            Window::Wayland { display, surface } => {
                wayland::Feedback::new(display, surface).map(Self::Wayland)
            }
            _ => x11::Feedback::new(window).map(Self::X11),
        }
    }

    /// Asks about the present that is about to be made. After a failure, its number comes again.
    pub fn request(&mut self, number: u32) {
        match self {
            _ if self.awaits(number) => {}
            Self::X11(feedback) => feedback.request(number),
            Self::Wayland(feedback) => feedback.request(number),
        }
    }

    /// Whether this is the last present that was asked about, and has no answer yet.
    pub fn awaits(&self, number: u32) -> bool {
        Some(number)
            == match self {
                Self::X11(feedback) => feedback.last_awaited(),
                Self::Wayland(feedback) => feedback.last_awaited(),
            }
    }

    /// Reports the answers that have come. It never waits.
    pub fn collect(&mut self, report: Report) {
        match self {
            Self::X11(feedback) => feedback.collect(report),
            Self::Wayland(feedback) => feedback.collect(report),
        }
    }

    pub fn close(mut self, report: Report) {
        self.collect(report);
        match self {
            Self::X11(mut feedback) => feedback.give_up(report),
            Self::Wayland(feedback) => feedback.close(report),
        }
    }
}

/// Says that a frame was shown at `time` on `clock`, in terms that hold on any clock.
fn displayed(clock: libc::clockid_t, time: i64) -> PresentNews {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only to `now`.
    if unsafe { libc::clock_gettime(clock, &mut now) } != 0 {
        return PresentNews::Unanswered;
    }
    PresentNews::Displayed { ago: (now.tv_sec * 1_000_000_000 + now.tv_nsec).wrapping_sub(time) }
}
