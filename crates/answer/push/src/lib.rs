//! Sends profiles to an OpenTelemetry collector, by OTLP over HTTP.
//!
//! A [`Pusher`] turns each source that it is given into one request and queues it. A thread of its
//! own sends the queue, so a collector that is slow or down holds up nothing else.

mod client;
mod queue;
mod settings;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
pub use queue::Counts;
pub use settings::Settings;
use stackloom_analysis::{Analysis, Filter, Scope};
use stackloom_export::otlp::{Attributes, Otlp};
use stackloom_model::{Reader, Source};

use self::client::{Client, Outcome};
use self::queue::Queue;

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// How long a request is tried again, so that none can block those behind it for good.
const RETRY_TIME: Duration = Duration::from_secs(300);
/// How long the end of a recording waits for the collector.
const CLOSING_TIME: Duration = Duration::from_secs(5);

pub struct Pusher {
    attributes: Attributes,
    queue: Arc<Queue>,
}

impl Pusher {
    /// Sends nothing until it has read a source.
    pub fn start(settings: &Settings) -> Result<Self> {
        let client = Client::new(settings)?;
        let queue = Arc::<Queue>::default();
        let to_send = queue.clone();
        std::thread::Builder::new().name("push".into()).spawn(move || send(&client, &to_send))?;
        Ok(Self { attributes: settings.attributes.clone(), queue })
    }

    /// Reads the source to its end, and queues its profiles.
    pub fn push(&self, source: Box<dyn Source>) -> Result<()> {
        let mut reader = Reader::new(source);
        let mut scope = Scope::new(Filter::default(), reader.trace());
        let mut otlp = Otlp::new(None, self.attributes.clone());
        while let Some((trace, batch)) = reader.next_batch()? {
            scope.advance(trace, batch);
            otlp.feed(trace, batch, &scope);
        }
        let request = otlp.finish(reader.trace(), &scope);
        if request.profiles > 0 {
            self.queue.add(request.bytes);
        }
        Ok(())
    }

    /// Counts a source that could not be read as dropped.
    pub fn count_failure(&self, error: String) {
        self.queue.count_drop(error);
    }

    /// Gives what is queued a last chance, and counts the rest as dropped.
    pub fn close(&self) {
        self.queue.close(CLOSING_TIME);
    }

    pub fn counts(&self) -> Counts {
        self.queue.counts()
    }
}

fn send(client: &Client, queue: &Queue) {
    while let Some(request) = queue.take() {
        let deadline = Instant::now() + RETRY_TIME;
        let mut backoff = FIRST_BACKOFF;
        let outcome = loop {
            let is_last_try = queue.is_closing();
            let outcome = client.post(&request);
            let Outcome::Unavailable { error, retry_after } = &outcome else { break outcome };
            // The jitter keeps a fleet from coming back all at once.
            let pause = backoff.mul_f64(0.5 + fastrand::f64() / 2.0);
            backoff = LONGEST_BACKOFF.min(backoff * 2);
            let asked_pause = retry_after.unwrap_or_default().min(RETRY_TIME);
            if is_last_try || Instant::now() >= deadline || !queue.pause(error, asked_pause, pause)
            {
                break outcome;
            }
        };
        queue.settle(outcome);
    }
}
