fn main() -> std::process::ExitCode {
    telegpu_server::main()
}
