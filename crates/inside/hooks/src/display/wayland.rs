//! Wayland's presentation-time protocol. A request for feedback belongs to the surface's next
//! commit, which the driver makes during the present.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};
use std::ptr::null;
use std::sync::OnceLock;

use stackloom_provider::PresentNews;

use super::{Report, displayed};
use crate::guard::guarded;
use crate::linker::{Address, Library};

/// A hidden surface may get no answers for as long as it is hidden.
const MAX_AWAITED: usize = 1024;

/// `struct wl_message`.
#[repr(C)]
struct Message {
    name: *const c_char,
    signature: *const c_char,
    types: *const Address,
}

/// `struct wl_interface`.
#[repr(C)]
struct Interface {
    name: *const c_char,
    version: c_int,
    request_count: c_int,
    requests: *const Message,
    event_count: c_int,
    events: *const Message,
}

// SAFETY: it points only to constants.
unsafe impl Sync for Interface {}

/// The library needs the types of arguments only for objects that the compositor creates.
const fn message(name: &'static CStr, signature: &'static CStr) -> Message {
    const NO_TYPES: &[Address] = &[0; 7];
    Message { name: name.as_ptr(), signature: signature.as_ptr(), types: NO_TYPES.as_ptr() }
}

const fn interface(name: &'static CStr, requests: &[Message], events: &[Message]) -> Interface {
    let (request_count, event_count) = (requests.len() as c_int, events.len() as c_int);
    let (name, requests, events) = (name.as_ptr(), requests.as_ptr(), events.as_ptr());
    Interface { name, version: 1, request_count, requests, event_count, events }
}

const PRESENTATION_NAME: &CStr = c"wp_presentation";
const PRESENTATION_REQUESTS: &[Message] = &[message(c"destroy", c""), message(c"feedback", c"on")];
const PRESENTATION_EVENTS: &[Message] = &[message(c"clock_id", c"u")];
const FEEDBACK_EVENTS: &[Message] = &[
    message(c"sync_output", c"?o"),
    message(c"presented", c"uuuuuuu"),
    message(c"discarded", c""),
];
static PRESENTATION: Interface =
    interface(PRESENTATION_NAME, PRESENTATION_REQUESTS, PRESENTATION_EVENTS);
static FEEDBACK: Interface = interface(c"wp_presentation_feedback", &[], FEEDBACK_EVENTS);

mod opcode {
    pub const GET_REGISTRY: u32 = 1;
    pub const BIND: u32 = 0;
    pub const DESTROY: u32 = 0;
    pub const FEEDBACK: u32 = 1;
    pub const GLOBAL: u32 = 0;
    pub const PRESENTED: u32 = 1;
    pub const DISCARDED: u32 = 2;
}

/// `union wl_argument`, whose integers lie in the low half.
type Argument = usize;
type Dispatcher = unsafe extern "C" fn(Address, Address, u32, Address, *const Argument) -> c_int;

struct Client {
    registry_interface: Address,
    create_queue: unsafe extern "C" fn(Address) -> Address,
    destroy_queue: unsafe extern "C" fn(Address),
    create_wrapper: unsafe extern "C" fn(Address) -> Address,
    destroy_wrapper: unsafe extern "C" fn(Address),
    set_queue: unsafe extern "C" fn(Address, Address),
    construct: unsafe extern "C" fn(Address, u32, *mut Argument, Address, u32) -> Address,
    send: unsafe extern "C" fn(Address, u32, *mut Argument),
    add_dispatcher: unsafe extern "C" fn(Address, Dispatcher, Address, *const ()) -> c_int,
    destroy: unsafe extern "C" fn(Address),
    dispatch_pending: unsafe extern "C" fn(Address, Address) -> c_int,
}

impl Client {
    fn get() -> Option<&'static Self> {
        static FOUND: OnceLock<Client> = OnceLock::new();
        let library = Library::loaded(c"libwayland-client.so.0")?;
        // SAFETY: the types are those of wayland-client-core.h.
        let found = unsafe {
            Self {
                registry_interface: library.find(c"wl_registry_interface")?,
                create_queue: library.function(c"wl_display_create_queue")?,
                destroy_queue: library.function(c"wl_event_queue_destroy")?,
                create_wrapper: library.function(c"wl_proxy_create_wrapper")?,
                destroy_wrapper: library.function(c"wl_proxy_wrapper_destroy")?,
                set_queue: library.function(c"wl_proxy_set_queue")?,
                construct: library.function(c"wl_proxy_marshal_array_constructor_versioned")?,
                send: library.function(c"wl_proxy_marshal_array")?,
                add_dispatcher: library.function(c"wl_proxy_add_dispatcher")?,
                destroy: library.function(c"wl_proxy_destroy")?,
                dispatch_pending: library.function(c"wl_display_dispatch_queue_pending")?,
            }
        };
        Some(FOUND.get_or_init(|| found))
    }
}

/// Its objects are freed by [`Feedback::close`] alone: at a drop, the connection may be gone.
pub struct Feedback {
    display: Address,
    surface: Address,
    queue: Address,
    /// The library has its address, for [`on_event`].
    state: Box<RefCell<State>>,
}

struct State {
    client: &'static Client,
    own_address: Address,
    registry: Address,
    /// 0 until the compositor has offered it.
    presentation: Address,
    clock: Option<libc::clockid_t>,
    /// Each feedback object, and the number of its present.
    awaited: Vec<(Address, u32)>,
    answers: Vec<(u32, Option<i64>)>,
}

impl Feedback {
    /// It waits for no reply. The driver reads the connection, and that fills this queue too.
    pub fn new(display: Address, surface: Address) -> Option<Self> {
        let client = Client::get()?;
        let (awaited, answers) = Default::default();
        let state = State {
            client,
            own_address: 0,
            registry: 0,
            presentation: 0,
            clock: None,
            awaited,
            answers,
        };
        let state = Box::new(RefCell::new(state));
        let mut inner = state.borrow_mut();
        inner.own_address = &raw const *state as Address;
        // SAFETY: the program is using this display. By the wrapper, the registry is in this queue
        // from its start, and so are the objects that are made from it.
        let queue = unsafe {
            let (queue, wrapper) =
                ((client.create_queue)(display), (client.create_wrapper)(display));
            if queue == 0 || wrapper == 0 {
                return None;
            }
            (client.set_queue)(wrapper, queue);
            inner.registry =
                inner.construct(wrapper, opcode::GET_REGISTRY, [0], client.registry_interface);
            (client.destroy_wrapper)(wrapper);
            queue
        };
        drop(inner);
        Some(Self { display, surface, queue, state })
    }

    pub fn request(&mut self, number: u32) {
        let mut state = self.state.borrow_mut();
        if state.presentation != 0 && state.awaited.len() < MAX_AWAITED {
            let (arguments, made) = ([self.surface, 0], &raw const FEEDBACK as Address);
            // SAFETY: the program is presenting to this surface.
            match unsafe { state.construct(state.presentation, opcode::FEEDBACK, arguments, made) }
            {
                0 => {}
                feedback => state.awaited.push((feedback, number)),
            }
        }
    }

    pub fn last_awaited(&self) -> Option<u32> {
        self.state.borrow().awaited.last().map(|awaited| awaited.1)
    }

    pub fn collect(&mut self, report: Report) {
        let client = self.state.borrow().client;
        // SAFETY: the program is using this display, and the state is not borrowed.
        unsafe { (client.dispatch_pending)(self.display, self.queue) };
        let State { answers, clock, .. } = &mut *self.state.borrow_mut();
        for (number, time) in answers.drain(..) {
            let news = match (time, *clock) {
                (None, _) => PresentNews::Dropped,
                (Some(time), Some(clock)) => displayed(clock, time),
                (Some(_), None) => PresentNews::Unanswered,
            };
            report(number, news);
        }
    }

    pub fn close(self, report: Report) {
        let State { client, registry, presentation, awaited, .. } = self.state.into_inner();
        awaited.iter().for_each(|&(_, number)| report(number, PresentNews::Unanswered));
        let objects = awaited.iter().map(|awaited| awaited.0).chain([presentation, registry]);
        // SAFETY: these are this value's own, and the display is still open.
        unsafe {
            if presentation != 0 {
                (client.send)(presentation, opcode::DESTROY, [0].as_mut_ptr());
            }
            objects.filter(|&object| object != 0).for_each(|object| (client.destroy)(object));
            (client.destroy_queue)(self.queue);
        }
    }
}

impl State {
    /// Sends a request that makes an object, whose events then go to [`on_event`].
    ///
    /// # Safety
    /// The arguments and the interface are those that the request has.
    unsafe fn construct<const N: usize>(
        &self,
        parent: Address,
        opcode: u32,
        mut arguments: [Argument; N],
        made: Address,
    ) -> Address {
        // SAFETY: by the contract. Nobody else dispatches the queue, so no event comes in between.
        unsafe {
            let object = (self.client.construct)(parent, opcode, arguments.as_mut_ptr(), made, 1);
            if object != 0 {
                (self.client.add_dispatcher)(object, on_event, self.own_address, null());
            }
            object
        }
    }
}

unsafe extern "C" fn on_event(
    state: Address,
    object: Address,
    opcode: u32,
    _message: Address,
    arguments: *const Argument,
) -> c_int {
    // SAFETY: this runs within `collect`, and each event has the arguments of its signature.
    guarded(|| unsafe {
        let mut state = (*(state as *const RefCell<State>)).borrow_mut();
        let integer = |index| arguments.add(index).cast::<u32>().read();
        if object == state.registry {
            let is_wanted = || CStr::from_ptr(*arguments.add(1) as _) == PRESENTATION_NAME;
            if opcode == opcode::GLOBAL && state.presentation == 0 && is_wanted() {
                let bound = [integer(0) as Argument, PRESENTATION_NAME.as_ptr() as Argument, 1, 0];
                let made = &raw const PRESENTATION as Address;
                state.presentation = state.construct(object, opcode::BIND, bound, made);
            }
        } else if object == state.presentation {
            state.clock = Some(integer(0) as libc::clockid_t);
        } else if let (opcode::PRESENTED | opcode::DISCARDED, Some(position)) =
            (opcode, state.awaited.iter().position(|awaited| awaited.0 == object))
        {
            let time = (opcode == opcode::PRESENTED).then(|| {
                let seconds = i64::from(integer(0)) << 32 | i64::from(integer(1));
                seconds.wrapping_mul(1_000_000_000).wrapping_add(integer(2).into())
            });
            let (_, number) = state.awaited.remove(position);
            state.answers.push((number, time));
            (state.client.destroy)(object);
        }
    });
    0
}
