//! Lays out `target/PROFILE/python/stackloom` as a wheel would, in links to the sources and to the
//! libraries, so that a plain `cargo build` gives a package that can be imported.

#[cfg(unix)]
fn main() -> std::io::Result<()> {
    use std::path::{Path, PathBuf};

    fn link_tree(from: &Path, to: &Path) -> std::io::Result<()> {
        if !from.is_dir() {
            return std::os::unix::fs::symlink(from, to);
        }
        std::fs::create_dir_all(to)?;
        for entry in from.read_dir()? {
            let name = entry?.file_name();
            if name != "__pycache__" {
                link_tree(&from.join(&name), &to.join(&name))?;
            }
        }
        Ok(())
    }

    let sources = Path::new("../../../python/stackloom").canonicalize()?;
    println!("cargo::rerun-if-changed={}", sources.display());
    // OUT_DIR is target/PROFILE/build/CRATE/out.
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let package = out.join("../../../python/stackloom");
    let _ = std::fs::remove_dir_all(&package);
    link_tree(&sources, &package)?;
    std::fs::create_dir(package.join("profiles"))?;
    for (source, name) in [
        ("../../answer/analysis/python.stacktags", "python.stacktags"),
        ("../../core/wprp/profiles/stackloom.wprp", "python.wprp"),
    ] {
        link_tree(&Path::new(source).canonicalize()?, &package.join("profiles").join(name))?;
    }
    if std::env::var_os("CARGO_CFG_WINDOWS").is_some() {
        let link = |library, module| std::os::unix::fs::symlink(library, package.join(module));
        link("../../stackloom_pyprovider.dll", "_provider.pyd")?;
        return link("../../stackloom_native.dll", "_native.pyd");
    }
    let free_threaded = format!("_native.cpython-314t-{}-linux-gnu.so", std::env::consts::ARCH);
    for (library, module) in [
        ("libstackloom_pyprovider.so", "_provider.so"),
        ("libstackloom_native.so", "_native.abi3.so"),
        ("deps/libstackloom_native-t.so", &free_threaded),
    ] {
        std::os::unix::fs::symlink(Path::new("../..").join(library), package.join(module))?;
    }
    for library in ["libstackloom_heap.so", "libstackloom_hooks.so"] {
        let link = package.join("_hooks").join(library);
        std::os::unix::fs::symlink(Path::new("../../..").join(library), link)?;
    }
    Ok(())
}

#[cfg(not(unix))]
fn main() {}
