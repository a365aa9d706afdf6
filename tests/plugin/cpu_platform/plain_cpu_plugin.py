def platform():
    return "plain_cpu.Platform"
