//! Linker names to source names.

use std::borrow::Cow;
use std::fmt::{self, Write};

/// Substitutions let a short mangled name expand exponentially.
const MAX_LENGTH: usize = 16 << 10;

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_LENGTH {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}

/// A Rust name without its hash, a C++ name without its parameters, or else the name itself.
pub fn demangle(name: &str) -> Cow<'_, str> {
    if !name.starts_with("_Z") && !name.starts_with("_R") {
        return name.into();
    }
    // Neither scheme uses `@`, which starts a symbol's version or `@plt`.
    let (mangled, suffix) = name.split_at(name.find('@').unwrap_or(name.len()));
    let mut text = Bounded(String::new());
    let written = match rustc_demangle::try_demangle(mangled) {
        Ok(rust) => write!(text, "{rust:#}"),
        Err(_) => write_cpp(mangled, &mut text),
    };
    written.map_or(name.into(), |()| (text.0 + suffix).into())
}

fn write_cpp(mangled: &str, text: &mut Bounded) -> fmt::Result {
    // What follows a dot names a compiler's clone of the function, such as its cold part.
    let mangled = mangled.split('.').next().unwrap_or(mangled);
    let mut options = cpp_demangle::DemangleOptions::new();
    // GNU's tools keep the parameters of the function that a thunk or a clone stands for.
    let is_special = mangled.starts_with("_ZT") || mangled.starts_with("_ZG");
    if !is_special {
        options = options.no_params().no_return_type();
    }
    let (symbol, tail) = cpp_demangle::Symbol::with_tail(mangled.as_bytes()).or(Err(fmt::Error))?;
    symbol.structured_demangle(text, &options)?;
    // The library cannot parse the signatures of some templates, which are left out anyway.
    if !tail.is_empty() && !text.0.ends_with('>') {
        return Err(fmt::Error);
    }
    text.0 = in_gnu_style(std::mem::take(&mut text.0));
    Ok(())
}

/// Spells a name as c++filt, gdb and perf do.
fn in_gnu_style(mut name: String) -> String {
    const SPELLINGS: [(&str, &str); 4] = [
        // An empty parameter pack leaves its comma behind.
        (", >", ">"),
        ("std::nullptr_t", "decltype(nullptr)"),
        ("std::basic_istream<char, std::char_traits<char> >", "std::istream"),
        ("std::basic_iostream<char, std::char_traits<char> >", "std::iostream"),
    ];
    for (own, gnu) in SPELLINGS {
        while name.contains(own) {
            name = name.replace(own, gnu);
        }
    }
    if let Some(thunk) = name.strip_prefix("{virtual override thunk(")
        && let Some((offset, target)) = thunk.strip_suffix(")}").and_then(|it| it.split_once("}, "))
    {
        let kind = if offset.starts_with("{virtual") { "virtual" } else { "non-virtual" };
        name = format!("{kind} thunk to {target}");
    }
    // A local class's method keeps its qualifiers. In a conversion operator they are the name's.
    if !name.rsplit(')').next().is_some_and(|last| last.contains("operator ")) {
        for qualifier in [" &&", " &", " volatile", " const"] {
            if let Some(bare) = name.strip_suffix(qualifier)
                && (!bare.ends_with(')') || bare.ends_with("::operator()"))
            {
                name.truncate(bare.len());
            }
        }
    }
    with_literal_suffixes(with_full_constructors(name))
}

/// The constructors and destructors of abbreviated classes have the classes' full names.
fn with_full_constructors(mut name: String) -> String {
    const TRAITS: &str = "char, std::char_traits<char>";
    for class in ["string", "istream", "ostream", "iostream"] {
        let Some(start) = name.find(&format!("std::{class}::")) else { continue };
        let member = start + "std::::".len() + class.len();
        let tilde = if name[member..].starts_with('~') { "~" } else { "" };
        let rest = name[member + tilde.len()..].trim_start_matches("basic_").strip_prefix(class);
        if let Some(rest) = rest.filter(|rest| rest.is_empty() || rest.starts_with(['(', '<'])) {
            let allocator = if class == "string" { ", std::allocator<char>" } else { "" };
            let before = &name[..start];
            name = format!(
                "{before}std::basic_{class}<{TRAITS}{allocator} >::{tilde}basic_{class}{rest}"
            );
        }
    }
    name
}

/// `8ul` for `(unsigned long)8`.
fn with_literal_suffixes(mut name: String) -> String {
    const SUFFIXES: [(&str, &str); 5] = [
        ("(unsigned int)", "u"),
        ("(long)", "l"),
        ("(unsigned long)", "ul"),
        ("(long long)", "ll"),
        ("(unsigned long long)", "ull"),
    ];
    for (cast, suffix) in SUFFIXES {
        let mut parts = name.split(cast);
        let mut respelt = String::from(parts.next().unwrap_or_default());
        for part in parts {
            let rest = part.trim_start_matches(|it: char| it == '-' || it.is_ascii_digit());
            match &part[..part.len() - rest.len()] {
                "" => respelt.extend([cast, part]),
                number => respelt.extend([number, suffix, rest]),
            }
        }
        name = respelt;
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_their_hashes_and_parameters() {
        for (mangled, name) in [
            ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("_RNvCs1234_7mycrate4main", "mycrate::main"),
            ("_ZN5space3BoxIiE4growEm.cold", "space::Box<int>::grow"),
            ("_Znwm@plt", "operator new@plt"),
            // What c++filt -p gives.
            ("_ZN4Pipe3runI5PhaseJEEEvDpT0_", "Pipe::run<Phase>"),
            ("_ZZ5adaptIiEvT_ENK5Local4lookEv", "adapt<int>(int)::Local::look"),
            ("_ZNKSt6bitsetILm256EE4sizeEv", "std::bitset<256ul>::size"),
            ("_ZNSi3getEv", "std::istream::get"),
            ("_ZNSoD1Ev", "std::basic_ostream<char, std::char_traits<char> >::~basic_ostream"),
            ("_ZThn16_NSt9strstreamD1Ev", "non-virtual thunk to std::strstream::~strstream()"),
            (
                "_ZSt11make_sharedI1AJEESt10shared_ptrINSt9enable_ifIXntsrSt8is_arrayIT_E5valueES4_E4typeEEDpOT0_",
                "std::make_shared<A>",
            ),
            ("_Zebra", "_Zebra"),
            ("main", "main"),
        ] {
            assert_eq!(demangle(mangled), name);
        }
    }
}
