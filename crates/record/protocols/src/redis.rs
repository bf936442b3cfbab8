//! Redis's protocol, RESP. A command is an array of strings, of which only the first is kept.

use crate::message::{Ending, Request};
use crate::shapes::Shapes;
use crate::stream::{Framing, Unread};

const LONGEST_COMMAND: usize = 24;
const LONGEST_NUMBER_LINE: usize = 14;
const WAITING_COMMANDS: &str = "BLMOVE BLMPOP BLPOP BRPOP BRPOPLPUSH BZMPOP BZPOPMAX BZPOPMIN \
    MONITOR PSUBSCRIBE SSUBSCRIBE SUBSCRIBE WAIT XREAD XREADGROUP";

/// Takes a line such as `$12` from `position`.
fn number(bytes: &[u8], position: &mut usize, marker: u8) -> Result<usize, Framing> {
    let rest = bytes.get(*position..).unwrap_or_default();
    let Some(end) = rest.iter().take(LONGEST_NUMBER_LINE).position(|&byte| byte == b'\n') else {
        return Err(if rest.len() < LONGEST_NUMBER_LINE {
            Framing::Incomplete
        } else {
            Framing::Lost
        });
    };
    *position += end + 1;
    let digits = rest[..end].strip_prefix(&[marker]).and_then(|line| line.strip_suffix(b"\r"));
    let number = digits.and_then(|digits| str::from_utf8(digits).ok()?.parse::<u32>().ok());
    number.map(|number| number as usize).ok_or(Framing::Lost)
}

/// The command's name, and how many arguments follow it.
fn command<'a>(bytes: &'a [u8], position: &mut usize) -> Result<(&'a [u8], usize), Framing> {
    let strings = number(bytes, position, b'*')?;
    let length = number(bytes, position, b'$')?;
    if strings == 0 || !(1..=LONGEST_COMMAND).contains(&length) {
        return Err(Framing::Lost);
    }
    let name = bytes.get(*position..*position + length).ok_or(Framing::Incomplete)?;
    *position += length + 2;
    let is_name = name.iter().all(|byte| byte.is_ascii_alphabetic() || b"._".contains(byte));
    if is_name { Ok((name, strings - 1)) } else { Err(Framing::Lost) }
}

pub fn is_request(unread: Unread) -> bool {
    command(unread.bytes, &mut 0).is_ok()
}

pub fn read_request(unread: Unread, shapes: &mut Shapes, found: &mut Vec<Request>) -> Framing {
    let mut position = 0;
    let (name, arguments) = match command(unread.bytes, &mut position) {
        Ok(command) => command,
        Err(framing) => return framing,
    };
    let skipped = (0..arguments).try_for_each(|_| {
        let length = number(unread.bytes, &mut position, b'$')?;
        position += length + 2;
        Ok(())
    });
    if matches!(skipped, Err(Framing::Incomplete)) && unread.can_wait {
        return Framing::Incomplete;
    }
    let name = shapes.command(name);
    let is_waiting = WAITING_COMMANDS.split(' ').any(|waiting| *waiting == *name);
    found.push(Request { is_waiting, ..Request::new(name, Ending::Silence) });
    skipped.map_or(Framing::Lost, |()| Framing::Message { size: position as u64 })
}
