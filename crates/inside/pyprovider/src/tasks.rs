//! Which asyncio task or greenlet is running. By its name, reports tell a range's own samples from
//! those of the thread's other tasks.

use stackloom_model::Task;
use stackloom_provider::send::shortened;

use crate::api::Api;
use crate::frame::Frame;
use crate::object::{Object, modules};

/// A task comes first, since SQLAlchemy runs greenlets as parts of one. Raises nothing.
pub fn running() -> Option<String> {
    let modules = modules()?;
    asyncio_task(&modules).or_else(|| greenlet(&modules))
}

fn asyncio_task(modules: &Object) -> Option<String> {
    let asyncio = modules.entry(c"asyncio")?;
    asyncio.call_method(c"_get_running_loop")?;
    let name = asyncio.call_method(c"current_task")?.call_method(c"get_name")?;
    Some(shortened(&name.text()?).into())
}

/// It is named for its outermost frame, which a recorder sees in each sample. The hub is an event
/// loop, and no task.
fn greenlet(modules: &Object) -> Option<String> {
    let offsets = Api::get().offsets.as_ref().ok().filter(|_| is_in_greenlet(modules))?;
    let root = Frame::running(offsets).last()?;
    let file = root.code()?.file();
    let mut parts = file.rsplit(std::path::is_separator);
    let is_hub = parts.next() == Some("hub.py") && matches!(parts.next(), Some("gevent" | "hubs"));
    (!is_hub).then(|| Task::greenlet_name(root.address()))
}

/// Without a scheduler, a thread's main greenlet is just the thread. Raises nothing.
pub fn is_in_greenlet(modules: &Object) -> bool {
    let Some(greenlet) = modules.entry(c"greenlet") else { return false };
    let parent = || greenlet.call_method(c"getcurrent")?.attribute(c"parent");
    modules.entry(c"gevent.hub").or_else(|| modules.entry(c"eventlet.hubs")).is_some()
        || parent().is_some_and(|parent| !parent.is_none())
}
