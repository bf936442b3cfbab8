//! libFuzzer, on the target that `FUZZ_TARGET` names. `cargo xtask fuzz` builds and runs it.

#![cfg_attr(feature = "libfuzzer", no_main)]

use std::path::Path;
use std::sync::LazyLock;

use stackloom_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET names a target");
    TARGETS.iter().find(|target| target.name == name).expect("there is a target of that name")
});

fn plant_seeds(corpus: &Path) {
    for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{number}")), seed).expect("the corpus exists");
    }
}

libfuzzer_sys::fuzz_target!(
    init: std::env::var("FUZZ_CORPUS").iter().for_each(|corpus| plant_seeds(corpus.as_ref())),
    |input: &[u8]| {
        (TARGET.run)(input);
    }
);

/// Without libFuzzer this program is only there to be linted.
#[cfg(not(feature = "libfuzzer"))]
fn main() {
    eprintln!("run `cargo xtask fuzz`");
}
