use std::io::{Result, Write};

use stackloom_model::{Value, printable};

use crate::events::{Decoded, hex};

/// One line, and with `stack` one more for each frame, leaf first.
pub fn write_event(out: &mut impl Write, event: &Decoded, stack: bool) -> Result<()> {
    let (seconds, micros) = (event.time_ns / 1_000_000_000, event.time_ns / 1000 % 1_000_000);
    let thread = printable(if event.thread.is_empty() { event.process } else { event.thread });
    write!(out, "{seconds:4}.{micros:06} {thread:>16} {:>7}/{:<7} ", event.pid, event.tid)?;
    match event.cpu {
        Some(cpu) => write!(out, "[{cpu:03}]")?,
        None => write!(out, "     ")?,
    }
    write!(out, " {}:{}", printable(event.provider), printable(event.name))?;
    write_fields(out, &event.fields)?;
    if stack {
        for frame in event.stack.iter().rev() {
            write!(out, "\n\t{}", printable(frame))?;
        }
    } else if !event.own_frame.is_empty() {
        write!(out, " in {}", printable(event.own_frame))?;
    }
    writeln!(out)
}

/// Each with a space before it.
pub(super) fn write_fields(
    out: &mut (impl Write + ?Sized),
    fields: &[(&str, Value)],
) -> Result<()> {
    for (name, value) in fields {
        write!(out, " {}=", printable(name))?;
        write_value(out, value)?;
    }
    Ok(())
}

pub(crate) fn write_value(out: &mut (impl Write + ?Sized), value: &Value) -> Result<()> {
    match value {
        Value::Unsigned(number) => write!(out, "{number}"),
        Value::Signed(number) => write!(out, "{number}"),
        Value::Hex(number) => write!(out, "{number:#x}"),
        Value::Float(number) => write!(out, "{number}"),
        Value::Bool(flag) => write!(out, "{flag}"),
        Value::Text(text) if text.is_empty() || text.contains(' ') => {
            write!(out, "\"{}\"", printable(text))
        }
        Value::Text(text) => write!(out, "{}", printable(text)),
        Value::Bytes(bytes) => write!(out, "{}", hex(bytes)),
        Value::List(items) => {
            write!(out, "[")?;
            for (index, item) in items.iter().enumerate() {
                write!(out, "{}", if index == 0 { "" } else { ", " })?;
                write_value(out, item)?;
            }
            write!(out, "]")
        }
        Value::Record(members) => {
            write!(out, "{{")?;
            for (index, (name, member)) in members.iter().enumerate() {
                write!(out, "{}{}=", if index == 0 { "" } else { ", " }, printable(name))?;
                write_value(out, member)?;
            }
            write!(out, "}}")
        }
    }
}
