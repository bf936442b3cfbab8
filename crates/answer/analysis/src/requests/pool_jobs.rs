//! Finds the request for which an event loop had one of its threads run a job, as it does for a
//! synchronous route.
//!
//! No event links the two. The job is taken to be that of the shortest request that lasted through
//! all of its calls, and that made none itself.

use rustc_hash::FxHashMap;
use stackloom_model::{MarkRange, Nanos, StringId};

use super::callers::Work;
use crate::why::Span;

/// Of a process's jobs that are over, only so many wait for their requests.
const MOST_WAITING: usize = 1024;

#[derive(Clone, Debug, Default)]
pub(super) struct Job {
    tid: u32,
    step: u16,
    /// From the start of its first call to the end of its last.
    span: Span,
    pub work: Work,
    /// The best so far.
    pub request: Option<MarkRange>,
}

#[derive(Clone, Debug, Default)]
struct Pool {
    /// By tid: each thread's latest job, which may yet go on.
    latest: FxHashMap<u32, Job>,
    over: Vec<Job>,
}

/// By pid.
#[derive(Clone, Debug, Default)]
pub(super) struct PoolJobs(FxHashMap<u32, Pool>);

impl Job {
    fn consider(&mut self, request: MarkRange) {
        let is_shorter = self.request.is_none_or(|best| request.duration() < best.duration());
        if request.start <= self.span.0 && self.span.1 <= request.end && is_shorter {
            self.request = Some(request);
        }
    }

    /// No request that ends after `now` can be a better one.
    fn is_settled(&self, now: Nanos) -> bool {
        self.request.is_some_and(|best| now.saturating_sub(self.span.0) >= best.duration())
    }

    pub fn handler(&self) -> Option<StringId> {
        Some(self.work.handlers.winner()?.0)
    }
}

impl PoolJobs {
    /// The work of the job that made a call during `span`.
    pub fn call(&mut self, pid: u32, tid: u32, step: u16, span: Span) -> &mut Work {
        let pool = self.0.entry(pid).or_default();
        let new = || Job { tid, step, span, ..Job::default() };
        let job = pool.latest.entry(tid).or_insert_with(new);
        if job.step != step {
            if pool.over.len() == MOST_WAITING {
                pool.over.remove(0);
            }
            pool.over.push(std::mem::replace(job, new()));
        }
        job.span.1 = job.span.1.max(span.1);
        job.request = job.request.filter(|request| job.span.1 <= request.end);
        &mut job.work
    }

    /// The thread serves requests of its own, so it is none of a pool's.
    pub fn forget_thread(&mut self, pid: u32, tid: u32) {
        if let Some(pool) = self.0.get_mut(&pid)
            && pool.latest.remove(&tid).is_some()
        {
            pool.over.retain(|job| job.tid != tid);
        }
    }

    /// `request` has been answered. Returns the jobs whose requests are now known.
    pub fn request(&mut self, pid: u32, request: MarkRange) -> Vec<Job> {
        let Some(pool) = self.0.get_mut(&pid) else { return Vec::new() };
        pool.latest.values_mut().chain(&mut pool.over).for_each(|job| job.consider(request));
        pool.over.extract_if(.., |job| job.is_settled(request.end)).collect()
    }

    pub fn finish(self) -> impl Iterator<Item = Job> {
        self.0.into_values().flat_map(|pool| pool.over.into_iter().chain(pool.latest.into_values()))
    }
}
