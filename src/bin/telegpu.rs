fn main() -> std::process::ExitCode {
    telegpu_cli::main()
}
