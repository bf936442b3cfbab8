//! Proves that ETW works here. Its calls can claim success and do nothing, as Wine's do.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use uuid::Uuid;

use crate::session::Consumer;
use crate::{Enable, Etw, Properties, Session, SessionPlan};

const ROUND: Duration = Duration::from_millis(20);
const ROUNDS: u32 = 150;

/// Writes an event to a session of the kind that a recording uses, and reads it back.
pub fn self_test(etw: Arc<dyn Etw>) -> Result<()> {
    let guid = Uuid::new_v4();
    let provider = Enable { name: "of the self-test".into(), guid, level: 5, ..Enable::default() };
    let properties = Properties { minimum_buffers: 16, enable_flags: 0, ..Properties::default() };
    let plan = SessionPlan { properties, providers: vec![provider], ..SessionPlan::default() };
    let mut session = Session::start(etw.clone(), plan)?;

    let came_back = Arc::new(AtomicBool::new(false));
    let seen = came_back.clone();
    let consumer = Consumer::start(&session, move |record| {
        seen.fetch_or(record.descriptor.provider == guid, Relaxed);
    })?;
    session.enable()?;
    for _ in 0..ROUNDS {
        etw.write_event(guid).context("cannot write an ETW event")?;
        session.flush()?;
        if consumer.has_ended(ROUND)? || came_back.load(Relaxed) {
            break;
        }
    }
    ensure!(came_back.load(Relaxed), "an event that was written to ETW did not come back");
    session.stop().map(drop)
}
