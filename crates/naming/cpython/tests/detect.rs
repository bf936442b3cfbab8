use stackloom_cpython::Offsets;

const BASE: u64 = 0x10000;

#[test]
fn a_build_whose_debug_offsets_disagree_is_refused() {
    let export = |name: &str| (name != "_Py_ForgetReference").then_some(BASE);
    let image = |address, into: &mut [u8]| {
        into.fill(0);
        if address == BASE {
            into[..4].copy_from_slice(&0x030d_00f0_u32.to_le_bytes());
        }
        Some(())
    };
    let refusal = Offsets::detect(export, &image).unwrap().unwrap_err();
    assert!(refusal.to_string().contains("not those of a release of Python 3.13"));
}
