//! The native half of `stackloom.perf`, which stands in for the `perf` module of Linux 7.4.
//!
//! Its objects only point at an event. Each attribute is worked out when it is read, also long
//! after the callback has returned.

mod callchain;
mod evsel;
mod sample;
mod session;
mod shared;
mod threads;

use pyo3::prelude::*;
use stackloom_script::machine;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<callchain::Callchain>()?;
    module.add_class::<callchain::Node>()?;
    module.add_class::<sample::BranchEntry>()?;
    module.add_class::<sample::Sample>()?;
    module.add_class::<session::PerfSession>()?;
    module.add_class::<threads::Thread>()?;
    module.add_function(wrap_pyfunction!(syscall_name, module)?)?;
    module.add_function(wrap_pyfunction!(syscall_id, module)?)?;
    module.add_function(wrap_pyfunction!(arch_strerrno, module)?)
}

/// As in perf, a number that can be no ELF machine stands for this computer's.
fn machine_or_own(elf_machine: Option<i64>) -> u16 {
    let given = elf_machine.and_then(|number| u16::try_from(number).ok());
    given.filter(|&number| number != 0).unwrap_or_else(machine::own)
}

/// The name of a system call, or None.
#[pyfunction]
#[pyo3(signature = (id, elf_machine=None))]
fn syscall_name(id: i32, elf_machine: Option<i64>) -> Option<&'static str> {
    machine::syscall_name(machine_or_own(elf_machine), id.try_into().ok()?)
}

/// The number of a system call. Raises ValueError if there is none of that name.
#[pyfunction]
#[pyo3(signature = (name, elf_machine=None))]
fn syscall_id(name: &str, elf_machine: Option<i64>) -> PyResult<usize> {
    machine::syscall_id(machine_or_own(elf_machine), name).ok_or_else(|| {
        pyo3::exceptions::PyValueError::new_err(format!("there is no system call named {name}"))
    })
}

/// The name of an error number of either sign, such as "ENOENT", or None.
#[pyfunction]
#[pyo3(signature = (err, elf_machine=None))]
fn arch_strerrno(err: i32, elf_machine: Option<i64>) -> Option<&'static str> {
    machine::errno_name(machine_or_own(elf_machine), err.checked_abs()?)
}
