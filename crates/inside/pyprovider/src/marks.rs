//! Marks, ranges and frames.

use stackloom_model::{Phase, Present, Runtime, Tagged, Value};
use stackloom_provider::Events;
use stackloom_provider::send::{Listeners, MAX_FIELDS, MAX_TEXT, new_range, shortened};

use crate::method::{Arguments, python_functions};
use crate::object::{Class, Error, Object, Owned};
use crate::stack::send_stack;
use crate::{calls, tasks};

/// A session that wants calls gets them from the next mark on, even if it wants no marks.
const WAKES_UP: Events = Events::MARK.with(Events::INSTRUMENT);

python_functions! {
    fn mark(arguments) {
        let &[name] = arguments.positional() else { return mark_by_keyword(arguments) };
        if Listeners::of(WAKES_UP).any() {
            send(name, arguments.keywords(), Phase::Instant, 0)?;
        }
        Owned::none()
    }

    /// Takes the name and the fields. Returns the range, or 0 if nobody listens.
    fn begin_range(arguments) {
        let &[name] = arguments.positional() else {
            return Error::Type.raise("a range needs one name");
        };
        let range = if Listeners::of(WAKES_UP).any() { new_range() } else { 0 };
        if range != 0 {
            send(name, arguments.keywords(), Phase::Begin, range)?;
        }
        Owned::integer(range)
    }

    fn end_range(arguments) {
        let &[name, range] = arguments.positional() else {
            return Error::Type.raise("a range's end needs its name and number");
        };
        send(name, [].into_iter(), Phase::End, range.low_bits())?;
        Owned::none()
    }

    fn mark_stack(arguments) {
        let &[name] = arguments.positional() else {
            return Error::Type.raise("a mark needs one name");
        };
        let (listeners, name) = (Listeners::of(Events::STACK_SAMPLE), name.text()?);
        send_stack(listeners, Events::STACK_SAMPLE);
        listeners.stack_sample(&name);
        Owned::none()
    }

    /// Takes whether tracing starts.
    fn mark_thread(arguments) {
        let starts = arguments.positional().first().is_some_and(|starts| starts.is_true());
        Listeners::of(Events::THREAD).thread(starts);
        Owned::none()
    }

    fn is_recording(_) {
        Owned::boolean(Listeners::of(Events::MARK).any())
    }

    fn frame(arguments) {
        let swapchain = match (arguments.positional(), arguments.keywords().next()) {
            ([], None) => 0,
            ([number], None) if number.is_instance(Class::Int) => number.low_bits(),
            _ => return Error::Type.raise("frame() takes nothing, or the number of a swap chain"),
        };
        let listeners = Listeners::of(Events::PRESENT);
        if listeners.any() {
            let present = Present { runtime: Runtime::Python, in_call: Some(0), ..Present::default() };
            listeners.present(swapchain, &present);
        }
        Owned::none()
    }
}

/// `mark(name="text")`, as python-etwtrace allows.
#[cold]
fn mark_by_keyword(arguments: Arguments) -> Option<Owned> {
    let is_name = |(key, _): &(&Object, &Object)| key.text().is_some_and(|key| key == "name");
    let named = arguments.keywords().find(is_name).filter(|_| arguments.positional().is_empty());
    let Some((_, name)) = named else {
        return Error::Type.raise("mark() takes one name, and fields as keyword arguments");
    };
    if Listeners::of(WAKES_UP).any() {
        send(name, arguments.keywords().filter(|entry| !is_name(entry)), Phase::Instant, 0)?;
    }
    Owned::none()
}

#[inline(never)]
fn send<'a>(
    name: &Object,
    fields: impl Iterator<Item = (&'a Object, &'a Object)>,
    phase: Phase,
    range: u64,
) -> Option<()> {
    calls::start_if_asked();
    // All that can run Python code comes before the stack, which belongs to the very next event.
    let (name, mut encoded) = (name.text()?, Vec::new());
    let task = if phase == Phase::Begin { tasks::running() } else { None };
    for (key, value) in fields {
        const ROOM_FOR_NOTICE: usize = 32;
        let before = encoded.len();
        encode(&key.text()?, value, &mut Tagged(&mut encoded))?;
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

fn encode(key: &str, value: &Object, out: &mut Tagged) -> Option<()> {
    if let Some(truth) = value.as_bool() {
        out.put(key, &Value::Bool(truth));
    } else if let Some(number) = value.as_integer() {
        out.put(key, &i64::try_from(number).map_or(Value::Unsigned(number as u64), Value::Signed));
    } else if let Some(number) = value.as_float() {
        out.put(key, &Value::Float(number));
    } else if let Some(bytes) = value.as_bytes().filter(|bytes| bytes.len() <= MAX_TEXT) {
        out.put(key, &Value::Bytes(bytes));
    } else {
        out.text(key, &shortened(&value.text()?));
    }
    Some(())
}
