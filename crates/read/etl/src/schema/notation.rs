//! Reads the notation in which the built-in layouts are written.
//!
//! Fields are `Name:type`, apart by spaces; one without a name is padding. `type[N]` is an array
//! and `type(N)` has a length, where N is a number or an earlier field. `type{A,B}` names the
//! values from 0 on. Older versions of the event end at or after a `|`.

use std::sync::Arc;

use super::{Extent, Field, Schema, Type, ValueMap};

impl Schema {
    pub(super) fn of_notation(name: &str, notation: &str) -> Self {
        let (mut fields, mut optional) = (Vec::new(), false);
        for word in notation.split_whitespace() {
            match word.split_once(':') {
                Some((name, of)) => fields.push(Field { optional, ..field(name, of, &fields) }),
                None => optional = true,
            }
        }
        Self { name: name.into(), top: (0..fields.len()).collect(), fields, ..Self::default() }
    }
}

fn field(name: &str, notation: &str, earlier: &[Field]) -> Field {
    let (base, suffix) =
        notation.split_at(notation.find(['[', '(', '{']).unwrap_or(notation.len()));
    let inside = suffix.trim_matches(['[', ']', '(', ')', '{', '}']);
    let extent = || {
        let index = earlier.iter().position(|field| *field.name == *inside);
        index.map(Extent::Field).or(inside.parse().ok().map(Extent::Fixed))
    };
    let mut field = Field::new(name, type_named(base));
    match suffix.chars().next() {
        Some('[') => field.count = extent(),
        Some('(') => field.length = extent(),
        Some(_) => {
            let names = (0..).zip(inside.split(',').map(String::from)).collect();
            field.map = Some(Arc::new(ValueMap { is_bit_map: false, names }));
        }
        None => {}
    }
    field
}

fn type_named(name: &str) -> Type {
    let sized = name.split_at_checked(1).and_then(|(kind, bits)| Some((kind, bits.parse().ok()?)));
    match (sized.map(|(kind, bits): (_, u8)| (kind, bits / 8)), name) {
        (Some(("u", size)), _) => Type::Unsigned(size),
        (Some(("i", size)), _) => Type::Signed(size),
        (Some(("x", size)), _) => Type::Hex(size),
        (Some(("b", size)), _) => Type::Bool(size),
        (_, "ptr") => Type::Pointer,
        (_, "size") => Type::Size,
        (_, "wstr") => Type::Wide,
        (_, "str") => Type::Narrow,
        (_, "bytes") => Type::Binary,
        (_, "guid") => Type::Guid,
        (_, "time") => Type::FileTime,
        (_, "sid") => Type::Sid,
        (_, "user") => Type::TokenUser,
        (_, "port") => Type::Port,
        (_, "ipv4") => Type::Ipv4,
        (_, "ipv6") => Type::Ipv6,
        (_, "path") => Type::Path,
        (_, "file") => Type::FileKey,
        (_, "ticks") => Type::Ticks,
        (_, "since") => Type::Since,
        (_, "sample") => Type::SampleFlags,
        _ => Type::Unknown,
    }
}
