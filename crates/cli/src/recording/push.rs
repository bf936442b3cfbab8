//! Hands a session's periods to the pusher.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use stackloom_model::Source;
use stackloom_push::{Counts, Pusher, Settings};
use stackloom_session::{PeriodReader, PushStatus, Status};

#[derive(Serialize, Deserialize)]
pub struct Push {
    pub settings: Settings,
    pub period: Duration,
}

pub struct Pushing {
    pusher: Pusher,
    url: String,
    period: Duration,
}

impl Push {
    pub const DEFAULT_PERIOD: Duration = Duration::from_secs(10);

    pub fn start(&self) -> Result<Pushing> {
        let pusher = Pusher::start(&self.settings)?;
        Ok(Pushing { pusher, url: self.settings.shown_url(), period: self.period })
    }
}

impl PeriodReader for Pushing {
    fn period(&self) -> Duration {
        self.period
    }

    fn read(&self, period: Box<dyn Source>) -> Result<()> {
        self.pusher.push(period)
    }

    fn failed(&self, error: anyhow::Error) {
        self.pusher.count_failure(format!("a period could not be read: {error:#}"));
    }

    fn finish(&self) {
        self.pusher.close();
    }

    fn describe(&self, status: &mut Status) {
        let Counts { sent, queued, dropped, rejected_profiles, last_error } = self.pusher.counts();
        let url = self.url.clone();
        status.push =
            Some(PushStatus { url, sent, queued, dropped, rejected_profiles, last_error });
    }
}
