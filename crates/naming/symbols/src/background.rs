//! Work that a running recording must not wait for.

use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};

pub(crate) enum Background<T> {
    Running(Receiver<Option<T>>),
    Done(Option<T>),
}

impl<T: Send + 'static> Background<T> {
    /// Does the work here and now unless `in_thread`.
    pub fn start(in_thread: bool, work: impl FnOnce() -> Option<T> + Send + 'static) -> Self {
        if !in_thread {
            return Self::Done(work());
        }
        let (sender, receiver) = sync_channel(1);
        let thread = std::thread::Builder::new().name("debug info".into());
        // If the thread cannot start, the sender is dropped, which reads as no result.
        let _ = thread.spawn(move || sender.send(work()).is_ok());
        Self::Running(receiver)
    }

    /// Says whether the result has just come.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let Self::Running(receiver) = self else { return false };
        match receiver.try_recv() {
            Err(TryRecvError::Empty) => return false,
            result => *self = Self::Done(result.ok().flatten()),
        }
        self.result().is_some()
    }

    pub fn result(&self) -> Option<&T> {
        match self {
            Self::Running(_) => None,
            Self::Done(result) => result.as_ref(),
        }
    }
}
