/// glibc's hands large blocks back to the kernel at once, so chunks and large plans pay for every page again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    telegpu_server::main()
}
