//! Lists the system again and again. That takes many sampling periods, so it has its own thread.

use std::io;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use stackloom_win32::Listing;

/// A listing may take only one part in this many of the time.
const SHARE: u32 = 20;
const PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(250));

/// The thread ends soon after the receiver is dropped.
pub fn start() -> io::Result<Receiver<Listing>> {
    let (sender, receiver) = sync_channel(1);
    std::thread::Builder::new().name("listing".into()).spawn(move || {
        loop {
            let start = Instant::now();
            let listing = Listing::take(true);
            let pause = (start.elapsed() * SHARE).clamp(PAUSES.0, PAUSES.1);
            if listing.is_ok_and(|listing| sender.send(listing).is_err()) {
                break;
            }
            std::thread::sleep(pause);
        }
    })?;
    Ok(receiver)
}
