//! A deadline that can interrupt whatever its thread is waiting in.
//!
//! A tracer learns of a stop by `waitid`, which takes no timeout.

use std::io;
use std::mem::zeroed;
use std::ptr::null_mut;

use nix::errno::Errno;
use stackloom_model::Nanos;

use stackloom_sampler::clock::now;

/// It goes on ringing this often, in case a ring came just before the wait began.
const REPEAT: Nanos = 2_000_000;

pub struct Alarm {
    timer: libc::timer_t,
    deadline: Nanos,
    is_armed: bool,
}

fn signal() -> i32 {
    libc::SIGRTMIN() + 4
}

fn timespec(time: Nanos) -> libc::timespec {
    libc::timespec { tv_sec: (time / 1_000_000_000) as _, tv_nsec: (time % 1_000_000_000) as _ }
}

impl Alarm {
    /// For the calling thread.
    pub fn new() -> io::Result<Self> {
        extern "C" fn ring(_: i32) {}
        // SAFETY: all zeros are valid for these structs, every pointer is to a live local, and the
        // handler does nothing. Without `SA_RESTART`, it ends a wait.
        unsafe {
            let action = libc::sigaction { sa_sigaction: ring as *const () as usize, ..zeroed() };
            Errno::result(libc::sigaction(signal(), &action, null_mut()))?;
            let mut only: libc::sigset_t = zeroed();
            libc::sigaddset(&mut only, signal());
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &only, null_mut());

            let mut event: libc::sigevent = zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = signal();
            event.sigev_notify_thread_id = nix::unistd::gettid().as_raw();
            let mut timer = null_mut();
            Errno::result(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer))?;
            Ok(Self { timer, deadline: 0, is_armed: false })
        }
    }

    pub fn set(&mut self, deadline: Nanos) {
        self.deadline = deadline;
        if std::mem::take(&mut self.is_armed) {
            self.set_timer(0);
        }
    }

    /// Has the deadline end any wait. This costs more than a sample does, so it is done on demand.
    pub fn arm(&mut self) {
        if !std::mem::replace(&mut self.is_armed, true) {
            self.set_timer(self.deadline);
        }
    }

    fn set_timer(&self, time: Nanos) {
        let when = libc::itimerspec { it_value: timespec(time), it_interval: timespec(REPEAT) };
        // SAFETY: the timer lives as long as `self`.
        unsafe { libc::timer_settime(self.timer, libc::TIMER_ABSTIME, &when, null_mut()) };
    }

    pub fn has_rung(&self) -> bool {
        now() >= self.deadline
    }

    /// Returns at the deadline, or at a signal.
    pub fn sleep(&self) {
        let (clock, deadline) = (libc::CLOCK_MONOTONIC, timespec(self.deadline));
        // SAFETY: the call reads `deadline` and writes nothing.
        unsafe { libc::clock_nanosleep(clock, libc::TIMER_ABSTIME, &deadline, null_mut()) };
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: the timer is not used again.
        unsafe { libc::timer_delete(self.timer) };
    }
}
