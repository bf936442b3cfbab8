//! Marks, ranges and frames.

use pyo3::ffi;
use stackloom_model::{Phase, Present, Runtime, Tagged, Value};
use stackloom_provider::Events;
use stackloom_provider::send::{Listeners, MAX_FIELDS, MAX_TEXT, new_range, shortened};

use crate::api::{
    Arguments, Object, Owned, bytes, is_instance, none, python_functions, text, wrong_call,
};
use crate::code::send_stack;
use crate::{calls, tasks};

/// A session that wants calls gets them from the next mark on, even if it wants no marks.
const WAKES_UP: Events = Events::MARK.with(Events::INSTRUMENT);

python_functions! {
    fn mark(arguments) {
        if arguments.count != 1 {
            return mark_by_keyword(arguments);
        }
        if Listeners::of(WAKES_UP).any() {
            send(*arguments.values, arguments.keywords(), Phase::Instant, 0)?;
        }
        Some(none())
    }

    /// Takes the name and the fields. Returns the range, or 0 if nobody listens.
    fn begin_range(arguments) {
        let &[name] = arguments.positional() else { return wrong_call("a range needs one name") };
        let range = if Listeners::of(WAKES_UP).any() { new_range() } else { 0 };
        if range != 0 {
            send(name, arguments.keywords(), Phase::Begin, range)?;
        }
        Some(ffi::PyLong_FromUnsignedLongLong(range))
    }

    fn end_range(arguments) {
        let &[name, range] = arguments.positional() else {
            return wrong_call("a range's end needs its name and number");
        };
        send(name, [].into_iter(), Phase::End, ffi::PyLong_AsUnsignedLongLongMask(range))?;
        Some(none())
    }

    fn mark_stack(arguments) {
        let &[name] = arguments.positional() else { return wrong_call("a mark needs one name") };
        let (listeners, name) = (Listeners::of(Events::STACK_SAMPLE), text(name)?);
        send_stack(listeners, Events::STACK_SAMPLE);
        listeners.stack_sample(&name);
        Some(none())
    }

    /// Takes whether tracing starts.
    fn mark_thread(arguments) {
        Listeners::of(Events::THREAD).thread(arguments.positional() == [ffi::Py_True()]);
        Some(none())
    }

    fn is_recording(_) {
        Some(ffi::PyBool_FromLong(Listeners::of(Events::MARK).any().into()))
    }

    fn frame(arguments) {
        let swapchain = match *arguments.positional() {
            [] if arguments.names.is_null() => 0,
            [number] if arguments.names.is_null() && is_instance(number, &raw mut ffi::PyLong_Type) => {
                ffi::PyLong_AsUnsignedLongLongMask(number)
            }
            _ => return wrong_call("frame() takes nothing, or the number of a swap chain"),
        };
        let listeners = Listeners::of(Events::PRESENT);
        if listeners.any() {
            let present = Present { runtime: Runtime::Python, in_call: Some(0), ..Present::default() };
            listeners.present(swapchain, &present);
        }
        Some(none())
    }
}

/// `mark(name="text")`, as python-etwtrace allows.
#[cold]
unsafe fn mark_by_keyword(arguments: Arguments) -> Option<Object> {
    let is_name = |&(key, _): &(Object, Object)| text(key).is_some_and(|key| key == "name");
    let Some((_, name)) = arguments.keywords().find(is_name).filter(|_| arguments.count == 0)
    else {
        return wrong_call("mark() takes one name, and fields as keyword arguments");
    };
    if Listeners::of(WAKES_UP).any() {
        send(name, arguments.keywords().filter(|entry| !is_name(entry)), Phase::Instant, 0)?;
    }
    Some(none())
}

#[inline(never)]
unsafe fn send(
    name: Object,
    fields: impl Iterator<Item = (Object, Object)>,
    phase: Phase,
    range: u64,
) -> Option<()> {
    calls::start_if_asked();
    // All that can run Python code comes before the stack, which belongs to the very next event.
    let (name, mut encoded) = (text(name)?, Vec::new());
    let task = if phase == Phase::Begin { tasks::running() } else { None };
    if let Some(task) = &task {
        Tagged(&mut encoded).text("AsyncioTask", &shortened(task));
    }
    for (key, value) in fields {
        const ROOM_FOR_NOTICE: usize = 32;
        let before = encoded.len();
        encode(&text(key)?, value, &mut Tagged(&mut encoded))?;
        if encoded.len() + ROOM_FOR_NOTICE > MAX_FIELDS {
            encoded.truncate(before);
            Tagged(&mut encoded).put("fields_cut", &Value::Bool(true));
            break;
        }
    }
    let listeners = Listeners::of(Events::MARK);
    send_stack(listeners, Events::MARK);
    if let Some(task) = &task {
        listeners.task(task);
    }
    listeners.mark(&name, phase, range, &encoded);
    Some(())
}

unsafe fn encode(key: &str, value: Object, out: &mut Tagged) -> Option<()> {
    if value == ffi::Py_True() || value == ffi::Py_False() {
        out.put(key, &Value::Bool(value == ffi::Py_True()));
    } else if let Some(number) = integer(value) {
        out.put(key, &number);
    } else if is_instance(value, &raw mut ffi::PyFloat_Type) {
        out.put(key, &Value::Float(ffi::PyFloat_AsDouble(value)));
    } else if is_instance(value, &raw mut ffi::PyBytes_Type) && bytes(value).len() <= MAX_TEXT {
        out.put(key, &Value::Bytes(bytes(value)));
    } else {
        out.text(key, &shortened(&text(value)?));
    }
    Some(())
}

/// Also for NumPy's integers. Raises nothing.
unsafe fn integer(value: Object) -> Option<Value<'static>> {
    if ffi::PyIndex_Check(value) == 0 {
        return None;
    }
    let converted = Owned::new(ffi::PyNumber_Index(value)).map(|number| {
        let mut overflow = 0;
        match ffi::PyLong_AsLongLongAndOverflow(number.0, &mut overflow) {
            signed if overflow == 0 => Value::Signed(signed),
            _ => Value::Unsigned(ffi::PyLong_AsUnsignedLongLong(number.0)),
        }
    });
    if ffi::PyErr_Occurred().is_null() {
        return converted;
    }
    ffi::PyErr_Clear();
    None
}
