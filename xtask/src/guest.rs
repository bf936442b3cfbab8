//! Boots Debian's kernels under qemu, and runs tests there on this machine's own files.
//!
//! The guest sees those files through an overlay, so it changes none. It has no network.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::checks::test_venv;
use crate::shell::{cargo, root, run};

const PACKAGES: &str = "qemu-system-x86 busybox-static cpio debian-archive-keyring";
const USUAL_TESTS: &str = "tests/guest/old_kernels.py";
/// The folders of the modules that the guest needs to reach the files. Not all are in each kernel.
const MODULES: [&str; 6] =
    ["drivers/virtio", "fs/9p", "fs/fscache", "fs/netfs", "fs/overlayfs", "net/9p"];
/// As `tests/guest/init.sh` prints it.
const PASSED: &str = "guest status 0";
/// With a thread for each CPU, qemu 7.2 can keep a translation of the breakpoint that the kernel
/// writes while it enables a tracepoint. The guest then loops on that breakpoint for ever.
const ACCELERATOR: &str = "tcg,thread=single";
const TIME_LIMIT: &str = "45m";

#[derive(Clone, Copy, ValueEnum)]
pub enum Linux {
    /// Too old for the kernel capture. Debian has no 5.15.
    #[value(name = "5.10")]
    Bullseye,
    #[value(name = "6.1")]
    Bookworm,
}

pub fn test(only: Option<Linux>, pytest: &[String]) -> Result<()> {
    let installed = Command::new("dpkg").arg("--status").args(PACKAGES.split(' ')).output();
    ensure!(
        installed.is_ok_and(|output| output.status.success()),
        "this needs Debian on x86-64, and `apt-get install {PACKAGES}`"
    );
    test_venv()?;
    let built = match std::env::var_os("STACKLOOM_TEST_COMMAND") {
        Some(command) => command,
        None => run(&mut cargo("build -p stackloom")).map(|()| "target/debug/stackloom".into())?,
    };
    // A build on the host must not change it under the guest's cache.
    let stackloom = fresh_folder(root().join("target/guest/bin"))?.join("stackloom");
    fs::copy(built, &stackloom)?;
    let mut command = vec![
        "env".into(),
        format!("STACKLOOM_TEST_COMMAND={}", stackloom.display()),
        root().join("target/venv/bin/python").display().to_string(),
    ];
    command.extend(["-m", "pytest", "-v", "-p", "no:cacheprovider"].map(String::from));
    match pytest {
        [] => command.push(USUAL_TESTS.into()),
        _ => command.extend_from_slice(pytest),
    }
    for linux in only.as_ref().map_or(Linux::value_variants(), std::slice::from_ref) {
        let suite = match linux {
            Linux::Bullseye => "bullseye",
            Linux::Bookworm => "bookworm",
        };
        let folder = root().join("target/guest").join(suite);
        if !folder.join("kernel").exists() {
            fetch_kernel(suite, &folder)?;
        }
        pack_initramfs(&folder, &command)?;
        boot(&folder).with_context(|| format!("under the kernel of Debian {suite}"))?;
    }
    Ok(())
}

/// Unpacks the suite's kernel into `folder/kernel`. The machine's own apt lists stay as they are.
fn fetch_kernel(suite: &str, folder: &Path) -> Result<()> {
    let downloads = fresh_folder(folder.join("apt"))?;
    fs::create_dir_all(downloads.join("lists/partial"))?;
    let own_sources = ["indextargets", "--format", "$(REPO_URI)", "Label: Debian"];
    let mirrors = output(Command::new("apt-get").args(own_sources))?;
    let mirror = mirrors.lines().next().context("apt knows no mirror; run `apt-get update`")?;
    fs::write(downloads.join("sources.list"), format!("deb {mirror} {suite} main\n"))?;
    let apt = |program| {
        let here = downloads.display();
        let mut command = Command::new(program);
        command.current_dir(&downloads).args([
            format!("-oDir::Etc::SourceList={here}/sources.list"),
            format!("-oDir::State::Lists={here}/lists"),
            format!("-oDir::Cache={here}"),
            "-oDir::Etc::SourceParts=/dev/null".into(),
            "-oDir::State::Status=/dev/null".into(),
        ]);
        command
    };
    run(apt("apt-get").args(["update", "-qq"]))?;
    let needs = output(apt("apt-cache").args(["depends", "linux-image-amd64"]))?;
    let package = needs.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
    let package = package.with_context(|| format!("{suite} has no kernel"))?;
    run(apt("apt-get").args(["download", "-qq", package]))?;
    shell(&downloads, "dpkg --extract linux-image-*.deb unpacked && mv unpacked ../kernel")?;
    Ok(fs::remove_dir_all(downloads)?)
}

fn pack_initramfs(folder: &Path, command: &[String]) -> Result<()> {
    let files = fresh_folder(folder.join("initramfs"))?;
    fs::copy("/bin/busybox", files.join("busybox"))?;
    fs::copy("tests/guest/init.sh", files.join("init"))?;
    let quoted = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
    let words: Vec<_> = command.iter().map(|word| quoted(word)).collect();
    let workspace = quoted(&root().to_string_lossy());
    fs::write(files.join("job"), format!("cd {workspace} && {}\n", words.join(" ")))?;
    let wanted = MODULES.map(|modules| format!("-path '*/kernel/{modules}/*'")).join(" -o ");
    shell(&folder.join("kernel"), &format!("find lib {wanted} | cpio -pd --quiet ../initramfs"))?;
    shell(&files, "find . | cpio -o -H newc --quiet > ../initramfs.cpio")
}

fn boot(folder: &Path) -> Result<()> {
    let boot_files = fs::read_dir(folder.join("kernel/boot"))?.flatten();
    let mut images =
        boot_files.filter(|file| file.file_name().to_string_lossy().starts_with("vmlinuz"));
    let image = images.next().context("the package has no kernel image")?.path();
    let mut qemu = Command::new("timeout")
        .args([
            "--foreground",
            TIME_LIMIT,
            "qemu-system-x86_64",
            "-accel",
            ACCELERATOR,
            "-smp",
            "2",
            "-m",
            "2G",
        ])
        .args(["-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"])
        .args([
            "-virtfs",
            "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
        ])
        .args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off stackloom.guest"])
        .arg("-kernel")
        .arg(image)
        .arg("-initrd")
        .arg(folder.join("initramfs.cpio"))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot run qemu")?;
    let mut has_passed = false;
    for line in BufReader::new(qemu.stdout.take().expect("it is piped")).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        has_passed |= line == PASSED;
        println!("{line}");
    }
    qemu.wait()?;
    ensure!(has_passed, "the tests failed, or did not end within {TIME_LIMIT}");
    Ok(())
}

fn fresh_folder(path: PathBuf) -> Result<PathBuf> {
    if path.exists() {
        fs::remove_dir_all(&path)?;
    }
    fs::create_dir_all(&path)?;
    Ok(path)
}

fn shell(folder: &Path, script: &str) -> Result<()> {
    run(Command::new("sh").current_dir(folder).args(["-ec", script]))
}

fn output(command: &mut Command) -> Result<String> {
    Ok(String::from_utf8(command.stderr(Stdio::inherit()).output()?.stdout)?)
}
