//! The program's swap chains, and the reports of their presents.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use stackloom_model::{Present, Runtime};
use stackloom_provider::send::Listeners;
use stackloom_provider::{Events, PresentNews};

use crate::display::{Feedback, Window};
use crate::guard::guarded;
use crate::table::{Table, locked};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub runtime: Runtime,
    /// The display or the device.
    pub owner: usize,
    pub handle: u64,
}

struct Chain {
    handle: u64,
    /// What is known of every present before it is made.
    facts: Present,
    /// Of the present that is under way or comes next, counting from 1.
    number: u32,
    feedback: Option<Feedback>,
}

static CHAINS: Table<Key, Arc<Mutex<Chain>>> = Table::new();

thread_local! {
    /// Where on the stack the present that is under way began. Unlike a flag, it cannot stay set
    /// for good when an exception or a `longjmp` ends the call.
    static OUTER_CALL: Cell<usize> = const { Cell::new(0) };
}

pub fn create(key: Key, window: Option<Window>, facts: Option<Present>) {
    guarded(|| add(key, window, facts));
}

fn add(key: Key, window: Option<Window>, facts: Option<Present>) {
    // A call can come through two hooks. An entry that has been used is of an older chain.
    if CHAINS.get(key).is_none_or(|old| locked(&old).number > 1) {
        let facts = Present { runtime: key.runtime, ..facts.unwrap_or_default() };
        let feedback = window.and_then(Feedback::new);
        let chain = Chain { handle: key.handle, facts, number: 1, feedback };
        CHAINS.set(key, Arc::new(Mutex::new(chain)));
    }
}

/// Call it while their windows and connections still exist.
pub fn destroy(unwanted: impl Fn(&Key) -> bool) {
    let close = |chain: Arc<Mutex<Chain>>| {
        let chain = &mut *locked(&chain);
        if let Some(feedback) = chain.feedback.take() {
            feedback.close(&mut |number, news| report(chain.handle, number, news));
        }
    };
    guarded(|| CHAINS.remove_where(unwanted).into_iter().for_each(close));
}

/// Makes a call that presents to each of `keys`. `window` is for a chain that is not known yet, and
/// `succeeded` is given the call's result and a key's position.
///
/// One hook often leads to another: through a second preload, or from GL to the Vulkan that it is
/// built on. Only the outermost reports.
#[inline]
pub fn present<R: Copy>(
    keys: impl IntoIterator<Item = Key> + Clone,
    window: Option<Window>,
    call: impl FnOnce() -> R,
    succeeded: impl Fn(R, usize) -> bool,
) -> R {
    let here = &raw const window as usize;
    if here < OUTER_CALL.get() {
        return call();
    }
    OUTER_CALL.set(here);
    for key in keys.clone() {
        guarded(|| begin(key, window));
    }
    let result = call();
    for (position, key) in keys.into_iter().enumerate() {
        let succeeded = succeeded(result, position);
        guarded(|| end(key, succeeded));
    }
    OUTER_CALL.set(0);
    result
}

fn begin(key: Key, window: Option<Window>) {
    let listeners = Listeners::of(Events::PRESENT);
    let unknown = || {
        add(key, window, None);
        CHAINS.get(key)
    };
    let Some(chain) = CHAINS.get(key).or_else(unknown) else { return };
    let Chain { handle, facts, number, feedback } = &mut *locked(&chain);
    if let Some(feedback) = feedback {
        feedback.collect(&mut |number, news| report(*handle, number, news));
        if listeners.any() {
            feedback.request(*number);
        }
    }
    listeners.begin_present(*handle, *number, facts);
}

fn end(key: Key, succeeded: bool) {
    let Some(chain) = CHAINS.get(key) else { return };
    let Chain { handle, number, feedback, .. } = &mut *locked(&chain);
    if succeeded {
        let awaits_display = feedback.as_ref().is_some_and(|feedback| feedback.awaits(*number));
        report(*handle, *number, PresentNews::Returned { awaits_display });
        *number = number.wrapping_add(1).max(1);
    } else {
        report(*handle, *number, PresentNews::Failed);
    }
}

fn report(handle: u64, number: u32, news: PresentNews) {
    Listeners::of(Events::PRESENT).present_news(handle, number, news);
}
