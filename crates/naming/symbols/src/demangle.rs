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
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    cpp_demangle::Symbol::new(mangled).map_err(|_| fmt::Error)?.structured_demangle(text, &options)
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
            ("_Zebra", "_Zebra"),
            ("main", "main"),
        ] {
            assert_eq!(demangle(mangled), name);
        }
    }
}
