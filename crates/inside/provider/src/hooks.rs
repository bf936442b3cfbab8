//! The variables that put the library of `crates/inside/hooks` into a launched command and its descendants.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Result, ensure};

const LIBRARY: &str = "libstackloom_hooks.so";

pub fn environment(package: &Path) -> Result<Vec<(OsString, OsString)>> {
    let folder = package.join("_hooks");
    let (library, path) = (folder.join(LIBRARY), folder.to_string_lossy());
    ensure!(
        library.exists(),
        "--frames needs {}, which is missing\n\
         Install stackloom with pip, or in a checkout run python/develop.sh.",
        library.display()
    );
    ensure!(
        !path.contains([':', ';', '$']),
        "--frames cannot load its library from {path}, since the dynamic linker has a meaning for \
         ':', ';' and '$'\nInstall stackloom in another folder."
    );

    let mut variables = vec![
        // As an implicit layer, it is simply left out of a program that cannot load it.
        prepended("XDG_DATA_DIRS", &folder, "/usr/local/share:/usr/share"),
        // AddressSanitizer would refuse to run behind a preload.
        prepended("ASAN_OPTIONS", "verify_asan_link_order=0", ""),
    ];
    let mut preload = library.into_os_string();
    if path.contains(' ') {
        // A space ends a name in LD_PRELOAD.
        variables.push(prepended("LD_LIBRARY_PATH", &folder, ""));
        preload = LIBRARY.into();
    } else if Path::new(&format!("/lib/ld-musl-{}.so.1", env::consts::ARCH)).exists() {
        // A musl program dies of a preload that needs glibc, and ignores one that it cannot find.
        // Only glibc expands $ORIGIN, from which this climbs to the root.
        let mut from_program = OsString::from(format!("$ORIGIN{}", "/..".repeat(32)));
        from_program.push(preload);
        preload = from_program;
    }
    // An outer recording's hooks report to this one too; a second copy would count frames twice.
    if !env::var("LD_PRELOAD").is_ok_and(|outer| outer.contains(LIBRARY)) {
        variables.push(prepended("LD_PRELOAD", preload, ""));
    }
    Ok(variables)
}

/// `default` is what the list means when it is unset or empty.
fn prepended(name: &str, first: impl AsRef<OsStr>, default: &str) -> (OsString, OsString) {
    let rest = env::var_os(name).filter(|rest| !rest.is_empty()).unwrap_or(default.into());
    let parts = [first.as_ref(), &rest];
    (name.into(), parts[..if rest.is_empty() { 1 } else { 2 }].join(OsStr::new(":")))
}
