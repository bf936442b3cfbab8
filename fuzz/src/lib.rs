//! One target for each parser. libFuzzer runs them for `cargo xtask fuzz`, and a seeded mutator
//! for `cargo test`. Whatever the input, a target must return soon and in little memory.

#![cfg(target_os = "linux")]

mod consumers;
mod input;
mod one_file;
#[cfg(test)]
mod tests;

/// Each file of `targets/` is a target.
macro_rules! targets {
    ($($name:ident),*) => {
        mod targets {
            $(pub mod $name;)*
        }

        pub const TARGETS: &[Target] = &[$(Target {
            name: stringify!($name),
            seeds: targets::$name::seeds,
            run: targets::$name::run,
        }),*];

        #[cfg(test)]
        mod survives_damage {
            $(#[test]
            fn $name() {
                crate::tests::damage(crate::targets::$name::seeds(), crate::targets::$name::run);
            })*
        }
    };
}

targets!(
    cpython,
    debug_tables,
    elf,
    etl,
    framelog,
    jit,
    loom,
    pe,
    perfdata,
    protocols,
    ring,
    tracepoint,
    wprp
);

pub struct Target {
    pub name: &'static str,
    /// Undamaged inputs.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Says how many events, frames or the like it has found, which shows that seeds get far.
    pub run: fn(&[u8]) -> usize,
}
