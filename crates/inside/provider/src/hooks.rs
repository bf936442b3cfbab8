//! The variables that put the libraries of `crates/inside` into a command and its descendants.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Result, ensure};

use crate::{Preloads, heap};

const FRAMES_LIBRARY: &str = "libstackloom_hooks.so";

pub fn environment(package: &Path, preloads: Preloads) -> Result<Vec<(OsString, OsString)>> {
    let folder = package.join("_hooks");
    // AddressSanitizer would refuse to run behind a preload.
    let mut variables = vec![prepended("ASAN_OPTIONS", "verify_asan_link_order=0", "")];
    if preloads.frames {
        // As an implicit layer, it is simply left out of a program that cannot load it.
        variables.push(prepended("XDG_DATA_DIRS", &folder, "/usr/local/share:/usr/share"));
    }
    // A space ends a name in LD_PRELOAD.
    let is_by_name = folder.to_string_lossy().contains(' ');
    if is_by_name {
        variables.push(prepended("LD_LIBRARY_PATH", &folder, ""));
    }

    let mut names = Vec::new();
    for (is_wanted, flag, library) in
        [(preloads.heap, "--heap", heap::LIBRARY), (preloads.frames, "--frames", FRAMES_LIBRARY)]
    {
        // An outer recording's copy reports to this one too; a second would count things twice.
        if is_wanted && !env::var("LD_PRELOAD").is_ok_and(|outer| outer.contains(library)) {
            let path = path_for_linker(&folder, library, flag)?;
            names.push(if is_by_name { library.into() } else { path });
        }
    }
    if !names.is_empty() {
        variables.push(prepended("LD_PRELOAD", names.join(OsStr::new(":")), ""));
    }
    Ok(variables)
}

fn path_for_linker(folder: &Path, library: &str, flag: &str) -> Result<OsString> {
    let (library, folder) = (folder.join(library), folder.to_string_lossy());
    ensure!(
        library.exists(),
        "{flag} needs {}, which is missing\n\
         Install stackloom with pip, or in a checkout run python/develop.sh.",
        library.display()
    );
    ensure!(
        !folder.contains([':', ';', '$']),
        "{flag} cannot load its library from {folder}, since the dynamic linker has a meaning for \
         ':', ';' and '$'\nInstall stackloom in another folder."
    );
    let mut path = OsString::new();
    if Path::new(&format!("/lib/ld-musl-{}.so.1", env::consts::ARCH)).exists() {
        // A musl program dies of a preload that needs glibc, and ignores one that it cannot find.
        // Only glibc expands $ORIGIN, from which this climbs to the root.
        path.push(format!("$ORIGIN{}", "/..".repeat(32)));
    }
    path.push(library);
    Ok(path)
}

/// `default` is what the list means when it is unset or empty.
fn prepended(name: &str, first: impl AsRef<OsStr>, default: &str) -> (OsString, OsString) {
    let rest = env::var_os(name).filter(|rest| !rest.is_empty()).unwrap_or(default.into());
    let parts = [first.as_ref(), &rest];
    (name.into(), parts[..if rest.is_empty() { 1 } else { 2 }].join(OsStr::new(":")))
}
